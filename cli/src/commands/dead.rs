//! `dead` and `dlq`, which differ in whose entries they are about.

use clap::{Args, Subcommand, builder::NonEmptyStringValueParser as Filled};
use sendoff::operations::{self, Causes, DeadFilter, Holder, Run, Verdict};
use serde::Serialize;

use crate::{
    Context, Outcome,
    filters::FilterArgs,
    terminal::{Consent, Text, note, or_dash, row, tense},
};

#[derive(Subcommand)]
pub(crate) enum Dead {
    /// List them, with their errors
    List(Of<Relay, Listing>),
    /// Give them fresh attempts
    Retry(Of<Relay, Choice>),
    /// Give them up for good, which lets their keys go on
    Discard(Of<Relay, Choice>),
}

#[derive(Subcommand)]
pub(crate) enum Dlq {
    /// List them, with their errors; looking changes nothing
    List(Of<Group, Listing>),
    /// Show one, with its headers and body
    Show {
        /// The group
        group: String,
        /// The dead letter's id
        id: String,
    },
    /// Send them back to their group alone, with fresh attempts
    Redrive(Of<Group, Choice>),
    /// Delete them
    Discard(Of<Group, Choice>),
}

#[derive(Args)]
pub(crate) struct Of<H: Args, A: Args> {
    #[command(flatten)]
    holder: H,
    #[command(flatten)]
    args: A,
}

#[derive(Args)]
pub(crate) struct Relay {
    /// The relay's name
    #[arg(long, value_name = "NAME", default_value = "default")]
    relay: String,
}

#[derive(Args)]
pub(crate) struct Group {
    /// The group
    group: String,
}

#[derive(Args)]
pub(crate) struct Listing {
    /// Count them by cause instead
    #[arg(long, conflicts_with_all = ["topic", "key", "tenant", "subject", "since", "until", "cause", "error", "limit"])]
    by_cause: bool,

    #[command(flatten)]
    filter: DeadFilterArgs,
}

#[derive(Args)]
pub(crate) struct Choice {
    /// Those with these ids
    #[arg(value_name = "ID", value_parser = Filled::new())]
    ids: Vec<String>,

    /// All of them
    #[arg(long, conflicts_with = "ids")]
    all: bool,

    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    filter: DeadFilterArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
struct DeadFilterArgs {
    /// Whose reason or error holds this text
    #[arg(long, value_name = "TEXT", value_parser = Filled::new())]
    error: Option<String>,

    /// With this cause, as `list --by-cause` prints it
    #[arg(long, value_parser = Filled::new())]
    cause: Option<String>,

    /// No more than this many [default in a list: 50]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<u64>,

    #[command(flatten)]
    entry: FilterArgs,
}

impl From<DeadFilterArgs> for DeadFilter {
    fn from(DeadFilterArgs { error, cause, limit, entry }: DeadFilterArgs) -> Self {
        Self { ids: Vec::new(), entry: entry.into(), cause, error, limit }
    }
}

impl Dead {
    pub(super) async fn run(self, context: &Context) -> Outcome {
        let of = |it: Relay| Holder::Relay(it.relay);
        match self {
            Self::List(it) => list(context, &of(it.holder), it.args).await,
            Self::Retry(it) => decide(context, &of(it.holder), it.args, Verdict::Retry).await,
            Self::Discard(it) => decide(context, &of(it.holder), it.args, Verdict::Discard).await,
        }
    }
}

impl Dlq {
    pub(super) async fn run(self, context: &Context) -> Outcome {
        let of = |name: &str| Holder::Group(context.servers.group(name));
        match self {
            Self::List(it) => list(context, &of(&it.holder.group), it.args).await,
            Self::Show { group, id } => context.terminal.show(
                &context.servers.operator().await?.dead_letter(&of(&group), &id).await?,
                show,
            ),
            Self::Redrive(it) => {
                decide(context, &of(&it.holder.group), it.args, Verdict::Retry).await
            }
            Self::Discard(it) => {
                decide(context, &of(&it.holder.group), it.args, Verdict::Discard).await
            }
        }
    }
}

async fn list(
    Context { servers, terminal, .. }: &Context,
    holder: &Holder,
    args: Listing,
) -> Outcome {
    let operator = servers.operator().await?;
    if args.by_cause {
        return terminal.show(&operator.causes(holder).await?, causes);
    }
    let filter = DeadFilter::from(args.filter);
    let all = operator.dead(holder, &filter).await?;
    terminal.show(&all, |text, all| {
        if all.is_empty() {
            return text.line(format!("the {holder} has nothing dead that fits"));
        }
        row!(text, "ID", "FAILED", "TOPIC", "KEY", "ATTEMPTS", "REASON", "ERROR");
        for it in all {
            let failed = or_dash(it.failed_at.map(|at| at.relative()));
            row!(
                text,
                it.id,
                failed,
                it.topic,
                or_dash(it.key.as_ref()),
                it.attempts,
                it.reason,
                it.error
            );
        }
    })?;
    if filter.limit.is_none() && all.len() == 50 {
        note("there may be more; raise --limit, or try --by-cause");
    }
    Ok(())
}

fn causes(text: &mut Text, it: &Causes) {
    row!(text, "COUNT", "CAUSE");
    it.causes.iter().for_each(|one| row!(text, one.count, one.cause));
    if it.counted() < it.total {
        row!(text, it.total - it.counted(), "(not counted)");
    }
}

fn show(text: &mut Text, it: &operations::Dead) {
    row!(text, "id", it.id);
    row!(text, "group", format!("{}, on {}", it.holder, it.transport));
    row!(text, "topic", it.topic);
    row!(text, "key", or_dash(it.key.as_ref()));
    row!(text, "failed", or_dash(it.failed_at.map(|at| format!("{at}, {}", at.relative()))));
    row!(text, "attempts", it.attempts);
    row!(text, "reason", it.reason);
    row!(text, "error", it.error);
    for (name, value) in it.headers.iter().filter(|(name, _)| !name.starts_with("sendoff-")) {
        row!(text, format!("header.{name}"), value);
    }
    it.body.iter().for_each(|body| text.payload(body));
}

#[derive(Serialize)]
struct Decided {
    count: u64,
}

async fn decide(
    Context { servers, terminal, .. }: &Context,
    holder: &Holder,
    args: Choice,
    verdict: Verdict,
) -> Outcome {
    let Choice { mut ids, all, consent, filter } = args;
    ids.sort();
    ids.dedup();
    let mut filter = DeadFilter { ids, ..filter.into() };
    if !all && filter == (DeadFilter { limit: filter.limit, ..DeadFilter::default() }) {
        return Err("choose some, by id or with a filter, or pass --all".into());
    }
    // Not those that die while a person thinks it over.
    if filter.ids.is_empty() {
        let now = operations::Time(std::time::SystemTime::now());
        filter.entry.until = Some(filter.entry.until.map_or(now, |until| until.min(now)));
    }
    let (operator, named, mut count) = (servers.operator().await?, filter.ids.len() as u64, 0);
    let action = async |run| {
        count = operator.decide(holder, &filter, verdict, run).await?;
        filter.limit = Some(count);
        Ok(Decided { count })
    };
    let describe = |text: &mut Text, Decided { count }: &Decided, run: Run| {
        let verb = match verdict {
            Verdict::Retry => tense(run, "would send back", "sent back"),
            Verdict::Discard => tense(run, "would discard for good", "discarded"),
        };
        text.line(format!("{verb} {count} of what the {holder} has given up on"));
    };
    let consent = if verdict == Verdict::Retry { consent.given() } else { consent };
    terminal.carry_out(&consent, action, |plan| plan.count > 0, describe).await?;
    if count < named {
        return Err(format!(
            "{} of the {named} ids are not among the dead of the {holder}",
            named - count
        )
        .into());
    }
    Ok(())
}
