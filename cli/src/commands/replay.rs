use std::time::Duration;

use sendoff::operations::{Filter, Replay, Replayed, span};

use crate::{
    Context, Outcome,
    filters::FilterArgs,
    terminal::{Consent, Text, tense},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// To this group alone, which also backfills a new one
    #[arg(long, value_name = "NAME", required_unless_present = "all", conflicts_with = "all")]
    group: Option<String>,

    /// To every group, and whoever else listens on the broker
    #[arg(long)]
    all: bool,

    /// The first position; 0 is the beginning
    #[arg(long, value_name = "POSITION")]
    from: Option<u64>,

    /// The last position
    #[arg(long, value_name = "POSITION")]
    to: Option<u64>,

    /// How long the groups remember what they have handled
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    remembered_for: Duration,

    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    filter: FilterArgs,
}

pub(super) async fn run(Context { servers, terminal, .. }: &Context, args: Args) -> Outcome {
    let mut replay =
        args.group.map_or_else(Replay::to_all, |name| Replay::to_group(servers.group(&name)));
    (replay.filter, replay.from, replay.to) = (args.filter.into(), args.from, args.to);
    replay.remembered_for = args.remembered_for;
    if replay.filter == Filter::default() && args.from.or(args.to).is_none() {
        return Err(
            "say which entries, with --from, --since or a filter; --from 0 is all of them".into()
        );
    }
    let (operator, lifetime) = (servers.operator().await?, span(args.remembered_for.as_secs_f64()));
    let describe = |text: &mut Text, all: &Vec<Replayed>, run| {
        for Replayed { receiver, entries, forgotten, unroutable, .. } in all {
            text.line(format!(
                "{} {entries} entries to {receiver}",
                tense(run, "would send", "sent")
            ));
            if *forgotten > 0 {
                text.line(format!("  {forgotten} are older than {lifetime}, the dedup lifetime: handlers will run again for those"));
            }
            if *unroutable > 0 {
                text.line(format!("  {unroutable} reached no queue"));
            }
        }
        if all.is_empty() {
            text.line("there is nobody to send to");
        }
    };
    let runs_again = |plan: &Vec<Replayed>| plan.iter().any(|it| it.forgotten > 0);
    terminal
        .carry_out(
            &args.consent,
            async |run| operator.replay(&replay, run).await,
            runs_again,
            describe,
        )
        .await
}
