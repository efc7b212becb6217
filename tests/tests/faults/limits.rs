//! Large journals and oversized input, in bounded memory.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use sendoff::{Measurement, Metrics, Start};
use sendoff_tests::{Process, Recorder, Running, World, step, until};
use tokio::process::Command;

use crate::servers_to_oneself;

/// A worker that dies if it takes more memory than this, in MiB, or more processor time.
fn capped(role: &str, world: &World, memory: u32, seconds: u32) -> Command {
    let mut command = Command::new("sh");
    let script = format!("ulimit -d {} && ulimit -t {seconds} && exec \"$@\"", memory * 1024);
    command.args(["-c", &script, "-", env!("CARGO_BIN_EXE_worker"), role, &world.name]);
    command
}

async fn fill(world: &World, entries: u32, payload: &str) {
    let insert = format!(
        "INSERT INTO entries (seq, occurred_at, created_at, version, id, event_type, topic, key, payload, content_type)
         SELECT seq, now(), now(), 1, seq, 't', 't', seq % 1000, payload, 'a/b'
         FROM (SELECT nextval('entries_seq') AS seq FROM generate_series(1, {entries})) seqs,
              (SELECT payload FROM stored) one"
    );
    // A stored value is copied as it is, without being compressed again.
    world
        .execute(&format!(
            "CREATE TEMP TABLE stored AS SELECT ({payload})::bytea AS payload; {insert}"
        ))
        .await;
}

#[tokio::test]
async fn input_far_past_each_limit_is_refused_under_a_cap_on_memory_and_time() {
    let (_turn, world) = (servers_to_oneself().await, World::new().await);
    assert!(capped("oversized", &world, 1024, 10).status().await.unwrap().success());
}

#[tokio::test]
async fn a_huge_backlog_with_stale_statistics_is_relayed_in_256_mib_and_then_pruned_in_small_steps()
{
    let (_turn, world) = (servers_to_oneself().await, World::new().await);
    world.execute("ALTER TABLE entries SET (autovacuum_enabled = false); ANALYZE entries").await;
    fill(&world, 2000, "repeat('x', 1 << 20)").await;
    fill(&world, 1_000_000, "'small'").await;
    let mut relay = Process::start(&mut capped("discarding-relay", &world, 256, 200));
    let client = world.client().await;
    for position in [2000, 500_000, 1_002_000] {
        let has_passed = format!("SELECT FROM standings WHERE position >= {position}");
        let has_passed = async || {
            assert_eq!(relay.ended(), None);
            tokio::time::sleep(Duration::from_millis(200)).await;
            client.execute(&has_passed, &[]).await.unwrap() > 0
        };
        until("the relay has got there", has_passed).await;
    }
    relay.signal("KILL").await;
    world.execute("SELECT release(name, epoch) FROM followers").await;

    let steps = Arc::new(Mutex::new(Vec::new()));
    let replica = |name| {
        let steps = steps.clone();
        let metrics = Metrics::new(move |_, measurement| {
            if let Measurement::Cleaned { count } = measurement {
                steps.lock().unwrap().push(count);
            }
        });
        let relay = world.relay(&Recorder::default()).name(name).start_at(Start::Now);
        Running::relay(relay.retention(Duration::from_secs(1)).metrics(metrics))
    };
    let relays = join_all(["default", "default", "second", "second"].map(replica)).await;
    let mut numbers = 0..;
    let has_levelled_off = async || {
        world.commit(&[step("k", numbers.next().unwrap())]).await;
        assert!(relays.iter().all(|it| !it.handle.health().to_string().contains("deadlock")));
        steps.lock().unwrap().iter().sum::<u64>() > 1_002_010
    };
    until("all the old entries are gone, and new ones go too", has_levelled_off).await;
    assert!(steps.lock().unwrap().iter().all(|step| *step <= 6000));
    world.store.drop_schema().await.unwrap();
}
