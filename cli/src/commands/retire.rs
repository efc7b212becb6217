//! `prune`, `follower` and `group`.

use std::time::Duration;

use clap::{Args, Subcommand};
use sendoff::operations::{Kind, Pruned, Removed, Run};

use super::status;
use crate::{
    Context, Outcome,
    terminal::{Consent, Text, note, tense},
};

#[derive(Args)]
pub(crate) struct PruneArgs {
    /// Those that joined the journal at least this long ago, such as 72h
    #[arg(long, value_name = "DURATION", default_value = "72h", value_parser = humantime::parse_duration)]
    older_than: Duration,

    #[command(flatten)]
    consent: Consent,
}

#[derive(Subcommand)]
pub(crate) enum Follower {
    /// List them, with their owners and lags
    List,
    /// Retire one that no longer runs, so that retention stops waiting for it
    Remove {
        /// Its name; where that is ambiguous, relay#NAME, group#NAME or projection#NAME
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Subcommand)]
pub(crate) enum Group {
    /// List them, on the brokers and on the journal
    List,
    /// Retire one that no longer runs, with its queues, messages and dead letters
    Remove {
        /// Its name
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

pub(super) async fn prune(Context { servers, terminal, .. }: &Context, args: PruneArgs) -> Outcome {
    let operator = servers.operator().await?;
    let describe =
        |text: &mut Text, Pruned { entries, held_back, held_back_by, .. }: &Pruned, run| {
            text.line(format!("{} {entries} entries", tense(run, "would delete up to", "deleted")));
            held_back_by.iter().for_each(|name| {
                text.line(format!("{held_back} more stay until `{name}` has passed them"))
            });
        };
    let action = async |run| operator.prune(args.older_than, run).await;
    terminal.carry_out(&args.consent, action, |plan| plan.entries > 0, describe).await
}

impl Follower {
    pub(super) async fn run(self, Context { servers, terminal, .. }: &Context) -> Outcome {
        let operator = servers.operator().await?;
        let all = operator.journal_overview(None).await?.followers;
        let Self::Remove { name, consent } = self else {
            return terminal.show(&all[..], status::followers);
        };
        let full_name = |kind: Kind, name: &str| format!("{kind}#{name}");
        let named = Vec::from_iter(
            all.iter().filter(|it| it.name == name || full_name(it.kind, &it.name) == name),
        );
        let [it] = named[..] else {
            let (problem, choice) = if named.is_empty() {
                ("no follower is", Vec::from_iter(&all))
            } else {
                ("several followers are", named)
            };
            let choice =
                Vec::from_iter(choice.iter().map(|it| full_name(it.kind, &it.name))).join(", ");
            let choice = if choice.is_empty() { "none" } else { &choice };
            return Err(format!("{problem} named `{name}`; there are: {choice}").into());
        };
        let action = async |run| operator.remove_follower(it.kind, &it.name, run).await;
        terminal.carry_out(&consent, action, |_| true, removal).await
    }
}

impl Group {
    pub(super) async fn run(self, Context { servers, terminal, .. }: &Context) -> Outcome {
        let operator = servers.operator().await?;
        let Self::Remove { name, consent } = self else {
            let (all, outages) = operator.groups().await?;
            terminal.show(&all[..], status::groups)?;
            outages.iter().for_each(|outage| note(&outage.detail));
            return if outages.is_empty() { Ok(()) } else { Err("the list is incomplete".into()) };
        };
        let action = async |run| operator.remove_group(&servers.group(&name), run).await;
        terminal.carry_out(&consent, action, |_| true, removal).await
    }
}

fn removal(text: &mut Text, Removed { what, unfinished, dead, .. }: &Removed, run: Run) {
    let verb = tense(run, "would remove", "removed");
    text.line(format!(
        "{verb} the {what}, with {unfinished} entries that it has not dealt with, and {dead} dead"
    ));
}
