mod dashboard;
mod dead;
mod doctor;
mod entries;
mod erase;
mod migrate;
mod projection;
mod relay;
mod replay;
mod retire;
mod status;

use std::io::Write;

use clap::{CommandFactory, Subcommand};

use crate::{Cli, Context, Outcome};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show what is pending, dead or behind, and what needs attention
    Status(status::Args),
    /// Tell one entry's story
    Show {
        /// The entry's id
        id: String,
    },
    /// List the newest entries
    List(entries::ListArgs),
    /// Follow entries as they commit
    Tail(crate::filters::FilterArgs),
    /// Look at, retry or discard the entries that a relay has given up on
    #[command(subcommand)]
    Dead(dead::Dead),
    /// Look at, redrive or discard a consumer group's dead letters
    #[command(subcommand)]
    Dlq(dead::Dlq),
    /// Look at, rebuild or steer projections
    #[command(subcommand)]
    Projection(projection::Command),
    /// Send a range of the journal again
    Replay(replay::Args),
    /// Delete old entries that every follower is done with
    Prune(retire::PruneArgs),
    /// Manage the relays, projections and groups that follow the journal
    #[command(subcommand)]
    Follower(retire::Follower),
    /// Manage consumer groups
    #[command(subcommand)]
    Group(retire::Group),
    /// Delete a subject's, a tenant's or a key's entries
    Erase(erase::Args),
    /// Check the servers, their settings and the outbox, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Serve the web dashboard
    Dashboard(dashboard::Args),
    /// Publish committed entries to RabbitMQ or NATS, until SIGTERM or Ctrl-C
    Relay(Box<relay::Args>),
    /// Manage the outbox's schema
    #[command(subcommand)]
    Migrate(migrate::Command),
    /// Print a completion script
    Completions {
        /// For this shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::Status(args) => status::run(context, args).await,
            Self::Show { id } => entries::show(context, &id).await,
            Self::List(args) => entries::list(context, args).await,
            Self::Tail(filter) => entries::tail(context, filter.into()).await,
            Self::Dead(command) => command.run(context).await,
            Self::Dlq(command) => command.run(context).await,
            Self::Projection(command) => command.run(context).await,
            Self::Replay(args) => replay::run(context, args).await,
            Self::Prune(args) => retire::prune(context, args).await,
            Self::Follower(command) => command.run(context).await,
            Self::Group(command) => command.run(context).await,
            Self::Erase(args) => erase::run(context, args).await,
            Self::Doctor(args) => doctor::run(context, args).await,
            Self::Dashboard(args) => dashboard::run(context, args).await,
            Self::Relay(args) => relay::run(context, *args).await,
            Self::Migrate(command) => command.run(context).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "sendoff", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
        }
    }
}
