//! Runs writers, relays, consumers and projections as processes of their own, under faults that are
//! drawn from a seed, and then compares what happened with the guarantees.

mod brokers;
mod checker;
mod faults;
mod fleet;
mod history;
mod plants;
mod run;
mod setup;
mod workers;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::{
    faults::Kind,
    plants::Plant,
    setup::{Broker, Server, Setup},
    workers::Role,
};

#[derive(Parser)]
#[command(name = "./dev chaos", about = "Checks the guarantees under random faults")]
struct Args {
    /// Decides the faults, the load, and whether entries are packed [default: a new one]
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    seed: u64,
    /// How long faults go on. The run then waits for everything to arrive
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// [default: rabbitmq for an even seed, and nats for an odd one]
    #[arg(long)]
    broker: Option<Broker>,
    /// Only these kinds of fault [default: all]
    #[arg(long, value_delimiter = ',', value_name = "KINDS", conflicts_with = "cluster")]
    faults: Vec<Kind>,
    /// No faults, and a report of each process's memory
    #[arg(long, conflicts_with_all = ["faults", "cluster", "recovery"])]
    soak: bool,
    /// Fail clusters of these servers over, one run for each [default: all four]
    #[arg(long, num_args = 0.., value_delimiter = ',', value_name = "SERVERS", conflicts_with = "broker")]
    cluster: Option<Vec<Server>>,
    /// Each fault once, alone, with the time until everything has caught up
    #[arg(long)]
    recovery: bool,
    /// Run with a bug, which the checker should find
    #[arg(long, value_name = "BUG")]
    plant: Option<Plant>,
    /// Shorten every lease, and every fault with it [default: the library's]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=10))]
    lease: Option<u64>,
    #[arg(long, hide = true)]
    worker: Option<Role>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(role) = args.worker {
        return workers::run(role, Setup::inherited()?, args.seed)
            .await
            .map(|()| ExitCode::SUCCESS);
    }
    let clusters = match &args.cluster {
        None => vec![None],
        Some(all) if all.is_empty() => Server::value_variants().iter().copied().map(Some).collect(),
        Some(some) => some.iter().copied().map(Some).collect(),
    };
    let mut has_held = true;
    for cluster in clusters {
        println!("to repeat this run: {}", command_line(args.seed));
        let verdict = run::run(&args, cluster).await?;
        println!("{verdict}");
        has_held &= verdict.has_held();
    }
    Ok(if has_held { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn command_line(seed: u64) -> String {
    let mut arguments = Vec::from_iter(std::env::args().skip(1));
    if !arguments.iter().any(|argument| argument.starts_with("--seed")) {
        arguments.push(format!("--seed {seed}"));
    }
    let is_newest = std::env::var("SENDOFF_DEV_NEWEST").is_ok_and(|it| !it.is_empty());
    format!("./dev {}chaos {}", if is_newest { "--newest " } else { "" }, arguments.join(" "))
}

/// A value as the command line spells it.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("none is skipped").get_name().to_owned()
}
