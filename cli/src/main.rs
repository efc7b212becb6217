//! The `sendoff` command.

mod commands;
mod config;
mod filters;
mod probes;
mod servers;
mod signal;
mod telemetry;
mod terminal;

use std::{io::ErrorKind, path::PathBuf, process::ExitCode};

use clap::Parser;
use sendoff::BoxError;

use crate::{
    commands::Command,
    servers::Servers,
    telemetry::{LogFormat, Telemetry},
    terminal::Terminal,
};

/// A transactional outbox for PostgreSQL
#[derive(Parser)]
#[command(name = "sendoff", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print JSON
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,

    /// How logs are written to standard error
    #[arg(
        long,
        global = true,
        env = "SENDOFF_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT",
        help_heading = "Output"
    )]
    log_format: LogFormat,

    /// Settings in TOML, which the environment and flags override [default: sendoff.toml, if it exists]
    #[arg(
        long,
        global = true,
        env = "SENDOFF_CONFIG",
        value_name = "FILE",
        help_heading = "Servers"
    )]
    config: Option<PathBuf>,

    #[command(flatten)]
    servers: Servers,
}

/// What each command works with.
struct Context {
    servers: Servers,
    terminal: Terminal,
    telemetry: Telemetry,
}

type Outcome<T = ()> = Result<T, BoxError>;

/// Ends a check that has printed what is wrong.
#[derive(Debug, thiserror::Error)]
#[error("the check has found a problem")]
struct Unwell;

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // As when the output goes to `head`.
    if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    } else if error.is::<Unwell>() {
        return ExitCode::from(3);
    }
    terminal::note(&format!("error: {error}"));
    ExitCode::FAILURE
}

fn run() -> Outcome {
    let Cli { command, json, log_format, servers, .. } = config::parse()?;
    // Outside the runtime, since the exporters block as they start and stop.
    let telemetry = Telemetry::start(log_format, matches!(command, Command::Relay(_)))?;
    let context = Context { servers, terminal: Terminal { json }, telemetry };
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command.run(&context));
    runtime.shutdown_background();
    context.telemetry.stop();
    outcome
}
