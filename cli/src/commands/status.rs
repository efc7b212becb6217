use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use sendoff::operations::{Counts, Follower, GroupView, Kind, Overview, span};

use crate::{
    Context, Outcome, Unwell,
    terminal::{Text, note, or_dash, row},
};

const REFRESH: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Count entries as this relay, or group that follows the journal, sees them
    #[arg(long, value_name = "NAME")]
    relay: Option<String>,

    /// Refresh every two seconds
    #[arg(long, conflicts_with = "check")]
    watch: bool,

    /// Exit with 3 if there is a problem
    #[arg(long)]
    check: bool,
}

pub(super) async fn run(Context { servers, terminal, .. }: &Context, args: Args) -> Outcome {
    let operator = servers.operator().await?;
    let mut overview = Ok(operator.overview(args.relay.as_deref()).await?);
    loop {
        if args.watch && !terminal.json && stdout().is_terminal() {
            write!(stdout(), "\x1b[H\x1b[2J")?;
            stdout().flush()?;
        }
        match &overview {
            Ok(overview) => terminal.show(overview, describe)?,
            Err(error) => note(&format!("error: {error}")),
        }
        if !args.watch {
            return if args.check && overview?.has_problems() {
                Err(Unwell.into())
            } else {
                Ok(())
            };
        }
        tokio::time::sleep(REFRESH).await;
        overview = operator.overview(args.relay.as_deref()).await;
    }
}

fn describe(text: &mut Text, it: &Overview) {
    let Counts { pending, claiming, published, dead, scheduled, oldest_pending_seconds, .. } =
        it.outbox;
    row!(text, "PENDING", "CLAIMING", "PUBLISHED", "DEAD", "SCHEDULED", "OLDEST PENDING");
    let scheduled = format!("{scheduled}{}", if scheduled >= 10_000 { "+" } else { "" });
    row!(
        text,
        pending,
        claiming,
        published,
        dead,
        scheduled,
        or_dash(oldest_pending_seconds.map(span))
    );
    if !it.followers.is_empty() {
        text.gap();
        followers(text, &it.followers);
    }
    if !it.groups.is_empty() {
        text.gap();
        groups(text, &it.groups);
    }
    text.gap();
    text.findings(&it.findings);
    if it.findings.is_empty() {
        text.line("nothing needs attention");
    }
    let has_relay = it.followers.iter().any(|it| it.kind == Kind::Relay);
    if has_relay && it.groups.iter().all(|group| group.transport == "postgres") {
        text.line("no group on a broker was checked; that needs AMQP_URL or NATS_URL");
    }
}

pub(super) fn followers(text: &mut Text, all: &[Follower]) {
    row!(text, "FOLLOWER", "KIND", "OWNER", "POSITION", "BEHIND", "LAG", "HELD", "DEAD");
    for it in all {
        let (owner, lag) =
            (it.owner.as_deref().unwrap_or("not running"), or_dash(it.lag_seconds.map(span)));
        row!(text, it.name, it.kind, owner, it.position, it.behind, lag, it.held, it.dead);
    }
}

pub(super) fn groups(text: &mut Text, all: &[GroupView]) {
    row!(text, "GROUP", "TRANSPORT", "STATE", "QUEUED", "DEAD", "TOPICS");
    for it in all {
        let state = if it.running { "running" } else { "not running" };
        row!(text, it.name, it.transport, state, or_dash(it.queued), it.dead, it.topics.join(" "));
    }
}
