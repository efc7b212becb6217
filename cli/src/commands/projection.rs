use std::time::Duration;

use clap::{Args, Subcommand, builder::NonEmptyStringValueParser as Filled};
use indicatif::{ProgressBar, ProgressStyle};
use sendoff::{
    Error,
    operations::{Operator, ProjectionView, Run, span},
    projection::{self, Fault},
};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::{
    Context, Outcome,
    terminal::{Consent, Terminal, Text, note, or_dash, row, tense},
};

const POLL: Duration = Duration::from_millis(100);
/// Between plain lines of progress, where there is no terminal for a bar.
const REPORT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List them
    List,
    /// Show where one stands, and what it has skipped
    Status(Name),
    /// Have a running application build its model again, and show the progress
    Rebuild(RebuildArgs),
    /// Give up a shadow rebuild, which leaves the live rows as they are
    Cancel(Name),
    /// Try the event that it is stuck on again
    Restart(Name),
    /// Go on without the event that it is stuck on
    Skip {
        #[command(flatten)]
        projection: Name,
        /// Only if that event is at this position
        position: Option<u64>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Stop its work on all replicas
    Pause(Name),
    /// Undo a pause
    Resume(Name),
}

#[derive(Args)]
pub(crate) struct Name {
    /// The projection
    name: String,
}

#[derive(Args)]
pub(crate) struct RebuildArgs {
    #[command(flatten)]
    projection: Name,

    /// Empty the live model and fill it again, instead of using a shadow
    #[arg(long)]
    in_place: bool,

    /// Only this tenant's rows
    #[arg(long, value_parser = Filled::new())]
    tenant: Option<String>,

    /// Only ask for it
    #[arg(long)]
    no_wait: bool,

    /// How long to wait while no application works on it
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = humantime::parse_duration)]
    patience: Duration,

    #[command(flatten)]
    consent: Consent,
}

#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    view: ProjectionView,
    skipped: Vec<Fault>,
}

impl Command {
    pub(super) async fn run(self, Context { servers, terminal, .. }: &Context) -> Outcome {
        let operator = servers.operator().await?;
        let (Name { name }, command, done) = match self {
            Self::List => return terminal.show(&operator.projections().await?[..], list),
            Self::Status(Name { name }) => {
                let (view, skipped) =
                    (operator.projection(&name).await?, operator.skipped(&name, 20).await?);
                return terminal.show(&Details { view, skipped }, status);
            }
            Self::Rebuild(args) => return rebuild(&operator, *terminal, args).await,
            Self::Skip { projection, position, consent } => {
                return skip(&operator, *terminal, &projection.name, position, &consent).await;
            }
            Self::Cancel(it) => {
                (it, projection::Command::CancelRebuild, "will give its rebuild up")
            }
            Self::Restart(it) => (it, projection::Command::Restart, "will try the event again"),
            Self::Pause(it) => (it, projection::Command::Pause, "is paused"),
            Self::Resume(it) => (it, projection::Command::Resume, "is no longer paused"),
        };
        terminal.show(&operator.command(&name, &command).await?, |text, view| {
            let idle = if view.running { "" } else { "; no application runs it now" };
            text.line(format!("{name} {done}{idle}"));
        })
    }
}

fn list(text: &mut Text, all: &[ProjectionView]) {
    if all.is_empty() {
        return text.line("there is no projection");
    }
    row!(text, "NAME", "STATE", "MODE", "VERSION", "POSITION", "BEHIND", "LAG");
    for it in all {
        row!(
            text,
            it.name,
            it.standing(),
            it.mode,
            it.version,
            it.position,
            it.pending_events,
            span(it.lag_seconds)
        );
    }
}

fn status(text: &mut Text, Details { view: it, skipped }: &Details) {
    row!(text, "name", format!("{}, version {}, {}", it.name, it.version, it.mode));
    row!(text, "state", it.standing());
    row!(
        text,
        "phase",
        format!(
            "{}; readers see {} model",
            it.phase,
            if it.is_whole { "a whole" } else { "a partial or outdated" }
        )
    );
    row!(
        text,
        "position",
        format!(
            "{}, which is {} entries and {} behind",
            it.position,
            it.pending_events,
            span(it.lag_seconds)
        )
    );
    row!(text, "table", or_dash(it.table.as_ref()));
    row!(text, "events", Vec::from_iter(it.event_types.iter().cloned()).join(" "));
    row!(text, "last rebuilt", or_dash(it.last_rebuild_at.map(|at| at.relative())));
    it.rebuild
        .iter()
        .for_each(|it| row!(text, "rebuild", format!("at {} of {}", it.position, it.until)));
    it.needs_rebuild.iter().for_each(|reason| row!(text, "needs a rebuild", reason));
    it.last_error
        .iter()
        .for_each(|error| row!(text, "last rebuild", format!("given up: it {error}")));
    it.fault.iter().for_each(|fault| row!(text, "stuck on", format!("{}, {fault}", fault.id)));
    skipped.iter().for_each(|fault| row!(text, "skipped", format!("{}, {fault}", fault.id)));
}

async fn skip(
    operator: &Operator,
    terminal: Terminal,
    name: &str,
    position: Option<u64>,
    consent: &Consent,
) -> Outcome {
    let fault = operator
        .projection(name)
        .await?
        .fault
        .filter(|it| position.is_none_or(|at| at == it.position));
    let at = position.map(|at| format!(" at position {at}")).unwrap_or_default();
    let fault = fault.ok_or_else(|| format!("the projection `{name}` is not stuck{at}"))?;
    let action = async |run| {
        if run == Run::Real {
            operator.command(name, &projection::Command::Skip(fault.position)).await?;
        }
        Ok(&fault)
    };
    let describe = |text: &mut Text, fault: &&Fault, run| {
        text.line(format!(
            "{name} {} go on without {}, {fault}",
            tense(run, "would", "will"),
            fault.id
        ));
    };
    terminal.carry_out(consent, action, |_| true, describe).await
}

async fn rebuild(operator: &Operator, terminal: Terminal, args: RebuildArgs) -> Outcome {
    let RebuildArgs { projection: Name { name }, in_place, tenant, no_wait, patience, consent } =
        args;
    let before = operator.projection(&name).await?;
    let (empties, command) =
        (in_place || before.table.is_none(), projection::Command::Rebuild { in_place, tenant });
    let action = async |run| match run {
        Run::Dry => Ok(before.clone()),
        Run::Real => {
            let asked = operator.command(&name, &command).await?;
            if no_wait { Ok(asked) } else { follow(operator, &before, patience).await }
        }
    };
    let describe = |text: &mut Text, _: &ProjectionView, run| {
        text.line(match (run, empties) {
            (Run::Dry, true) => {
                format!("would empty the model of {name}, which is partial until the rebuild ends")
            }
            (Run::Dry, false) => {
                format!("would rebuild {name} in a shadow, and then replace its rows")
            }
            (Run::Real, _) if no_wait => format!("asked for a rebuild of {name}"),
            (Run::Real, _) => format!("{name} is rebuilt"),
        });
    };
    terminal.carry_out(&consent, action, |_| empties, describe).await
}

async fn follow(
    operator: &Operator,
    before: &ProjectionView,
    patience: Duration,
) -> Result<ProjectionView, Error> {
    let style =
        ProgressStyle::with_template("{msg:8} {wide_bar} {human_pos}/{human_len}, {eta} left");
    let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
    let (name, mut last_worked, mut last_report) =
        (&before.name, Instant::now(), (String::new(), Instant::now()));
    let failed = |problem| Error::Projection { name: name.clone(), problem };
    loop {
        let it = operator.projection(name).await?;
        let (Some(rebuild), false) = (&it.rebuild, it.rebuilds_finished > before.rebuilds_finished)
        else {
            bar.finish_and_clear();
            return match &it.last_error {
                Some(error) if it.rebuilds_finished == before.rebuilds_finished => {
                    Err(failed(error.clone()))
                }
                _ => Ok(it),
            };
        };
        if let Some(fault) = rebuild.fault.as_ref().filter(|fault| fault.is_permanent) {
            return Err(failed(format!(
                "has halted its rebuild on {fault}; restart it, skip the event, or cancel"
            )));
        }
        let idle = match (it.is_paused, it.running) {
            (true, _) => Some("it is paused"),
            (_, false) => Some("no running application has picked it up"),
            _ => None,
        };
        match idle {
            Some(why) if last_worked.elapsed() >= patience => {
                return Err(failed(format!(
                    "is not being rebuilt: {why}; the request stays until that changes"
                )));
            }
            Some(_) => {}
            None => last_worked = Instant::now(),
        }
        let retrying = rebuild.fault.as_ref().map(|fault| format!("retrying {fault}"));
        let news = idle.map(|why| format!("waiting: {why}")).or(retrying);
        let stage = news.clone().unwrap_or_else(|| it.phase.to_string());
        bar.set_length(rebuild.until.max(rebuild.position));
        bar.set_position(rebuild.position);
        bar.set_message(it.phase.to_string());
        let is_due = stage != last_report.0 || bar.is_hidden() && last_report.1.elapsed() > REPORT;
        if is_due && (bar.is_hidden() || news.is_some()) {
            bar.suspend(|| {
                note(&news.unwrap_or_else(|| {
                    format!("{stage}: {} of {}", rebuild.position, rebuild.until)
                }))
            });
            last_report = (stage, Instant::now());
        }
        sleep(POLL).await;
    }
}
