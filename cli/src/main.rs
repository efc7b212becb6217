//! The `sendoff` command.

mod broker;
mod database;
mod relay;

use std::{
    io::{IsTerminal, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use sendoff::{BoxError, postgres::Postgres};
use tracing_subscriber::EnvFilter;

use crate::{database::Database, relay::RelayArgs};

/// A transactional outbox for PostgreSQL
#[derive(Parser)]
#[command(name = "sendoff", version)]
struct Cli {
    #[command(flatten)]
    database: Database,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Manage the outbox's schema
    #[command(subcommand)]
    Migrate(Migrate),
    /// Publish committed entries to RabbitMQ or NATS, until SIGTERM or Ctrl-C
    Relay(Box<RelayArgs>),
}

#[derive(Subcommand)]
enum Migrate {
    /// Create the schema, or bring it up to date
    Run,
    /// Print the migrations as SQL for another tool, to run in one transaction
    Sql {
        /// Only those after this version
        #[arg(long, value_name = "VERSION", default_value_t = 0)]
        after: u32,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    // The brokers' clients log each failure that sendoff reports too.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| "warn,sendoff=info,lapin=off,async_nats=off".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();

    let result = match cli.command {
        Command::Migrate(Migrate::Run) => migrate(&cli.database).await,
        Command::Migrate(Migrate::Sql { after }) => print_sql(&cli.database.schema, after),
        Command::Relay(args) => relay::run(&cli.database, *args).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn print_sql(schema: &str, after: u32) -> Result<(), BoxError> {
    Ok(std::io::stdout().write_all(Postgres::migration_sql(schema, after)?.as_bytes())?)
}

async fn migrate(database: &Database) -> Result<(), BoxError> {
    let schema = &database.schema;
    match database.connect().await?.migrate().await? {
        0 => println!("the schema `{schema}` is up to date"),
        1 => println!("applied 1 migration to the schema `{schema}`"),
        count => println!("applied {count} migrations to the schema `{schema}`"),
    }
    Ok(())
}
