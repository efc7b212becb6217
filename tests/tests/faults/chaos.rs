//! Short chaos runs: sendoff passes, and each planted bug is found.

use std::collections::HashMap;

use tokio::process::Command;

use crate::servers_to_oneself;

/// Whether it passed, and the counts of its last line.
async fn chaos(arguments: &str) -> (bool, HashMap<String, u64>) {
    let output = Command::new(env!("CARGO_BIN_EXE_chaos")).args(arguments.split(' ')).output();
    let output = output.await.unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}{}", String::from_utf8_lossy(&output.stderr));
    let counts = report.lines().last().unwrap().split(' ').map(|count| {
        let (name, count) = count.split_once('=').expect("it ended without a verdict");
        (name.to_owned(), count.parse().unwrap())
    });
    (output.status.success(), counts.collect())
}

#[tokio::test]
async fn a_short_run_on_each_broker_breaks_no_guarantee() {
    let _turn = servers_to_oneself().await;
    // Without the faults that take a minute to notice.
    let kinds = "--faults kill,freeze,restart,crash,cut,flush,rebuild,prune";
    for seed in [2, 1] {
        let (has_held, counts) =
            chaos(&format!("--seed {seed} --seconds 20 --lease 3 {kinds}")).await;
        assert!(has_held && counts["committed"] > 100 && counts["faults"] > 5, "{counts:?}");
    }
}

#[tokio::test]
async fn the_checker_finds_each_planted_bug() {
    let _turn = servers_to_oneself().await;
    let finds = async |bug: &str, faults: &str, breach: &str| {
        let arguments = format!("--seed 2 --seconds 20 --lease 1 --plant {bug} --faults {faults}");
        let (has_held, counts) = chaos(&arguments).await;
        assert!(!has_held && counts[breach] > 0, "{bug}: {counts:?}");
    };
    tokio::join!(
        finds("plain-cursor", "prune", "lost"),
        finds("early-ack", "kill", "repeated_effects"),
        finds("no-fencing", "freeze", "repeated_effects"),
    );
}
