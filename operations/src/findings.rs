//! What needs a person, and what they should do.

use std::fmt;

use sendoff_outbox::Error;
use serde::Serialize;

use crate::{Kind, Overview, span};

/// How far behind a follower may be before it is a finding.
const LAG_LIMIT: f64 = 300.0;

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name, such as `dead_letters`.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub detail: String,
    /// What to do, unless all is well.
    pub remedy: Option<String>,
}

/// How much a [`Finding`] matters, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// All is well.
    Ok,
    /// Nothing is stuck, but it may come to that.
    Warning,
    /// Something is stuck, or cannot work.
    Problem,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Finding {
    /// The problem that a server cannot be used.
    pub fn failed(check: &'static str, error: &Error) -> Self {
        let text = error.to_string();
        let (detail, remedy) = match (error, text.rsplit_once("; ")) {
            (Error::Config(_) | Error::Schema(_), Some(parts)) => parts,
            _ if text.contains("permission denied") => (
                &*text,
                "grant the role what the manual's page on PostgreSQL lists for an operator",
            ),
            _ => (&*text, "check that the server runs, and that its URL is right"),
        };
        Self::new(check, Severity::Problem, detail, remedy)
    }

    pub(crate) fn new(
        check: &'static str,
        severity: Severity,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { check, severity, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    pub(crate) fn fine(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, severity: Severity::Ok, detail: detail.into(), remedy: None }
    }
}

impl Overview {
    /// Whether any finding is a problem.
    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Problem)
    }

    pub(crate) fn diagnose(&mut self) {
        use Severity::{Problem, Warning};
        let mut add = |check, severity, detail: String, remedy: String| {
            self.findings.push(Finding::new(check, severity, detail, remedy));
        };
        let dead_letters = |name: &str, dead| {
            (
                format!("group {name} has {}", counted(dead, "dead letter", "dead letters")),
                format!("see why with `sendoff dlq list {name}`, then redrive or discard"),
            )
        };
        if self.followers.is_empty() && self.outbox.pending > 0 {
            let remedy = "start a relay, or a consumer group".to_owned();
            add("followers", Problem, "nothing follows the journal".to_owned(), remedy);
        }
        for it in &self.followers {
            let (kind, name) = (it.kind, &it.name);
            if !it.running {
                let severity = if it.behind + it.held > 0 { Problem } else { Warning };
                let remedy = format!(
                    "start it, or retire it with `sendoff follower remove {}`",
                    kind.stored(name)
                );
                add(
                    "followers",
                    severity,
                    format!("{kind} {name} is not running, which also holds retention back"),
                    remedy,
                );
            } else if let Some(lag) = it.lag_seconds.filter(|lag| *lag > LAG_LIMIT) {
                let (severity, remedy) = match kind {
                    Kind::Projection => {
                        (Warning, format!("see `sendoff projection status {name}`"))
                    }
                    // Its redeliveries take that long by design.
                    Kind::Group => (
                        Warning,
                        format!(
                            "see what waits with `sendoff list --state pending --relay {name}`"
                        ),
                    ),
                    Kind::Relay => (
                        Problem,
                        format!(
                            "check the broker, and `sendoff list --state pending --relay {name}`"
                        ),
                    ),
                };
                add("lag", severity, format!("{kind} {name} is {} behind", span(lag)), remedy);
            }
            if it.dead > 0 && kind == Kind::Relay {
                let detail =
                    format!("relay {name} has {}", counted(it.dead, "dead entry", "dead entries"));
                add(
                    "dead_entries",
                    Problem,
                    detail,
                    format!(
                        "see why with `sendoff dead list --relay {name}`, then retry or discard"
                    ),
                );
            } else if it.dead > 0 {
                let (detail, remedy) = dead_letters(name, it.dead);
                add("dead_letters", Problem, detail, remedy);
            }
        }
        for it in &self.waiting_topics {
            let detail = format!(
                "the topic {} began to wait {}: {}",
                it.topic,
                it.since.relative(),
                it.reason.split(';').next().unwrap_or_default()
            );
            let remedy = "start a consumer of it, or make room in its queue; if nobody needs it, declare it journal-only";
            add("bindings", Problem, detail, remedy.to_owned());
        }
        for it in &self.groups {
            let (name, transport) = (&it.name, it.transport);
            let remedy = format!("start it, or retire it with `sendoff group remove {name}`");
            match it.queued {
                None => add(
                    "bindings",
                    Problem,
                    format!(
                        "group {name} has lost its queue on {transport}, and misses its topics"
                    ),
                    format!("{remedy}; `sendoff replay` sends what it has missed"),
                ),
                Some(queued) if !it.running => add(
                    "groups",
                    Warning,
                    format!("group {name} is not running, with {queued} queued on {transport}"),
                    remedy,
                ),
                Some(_) => {}
            }
            if it.dead > 0 {
                let (detail, remedy) = dead_letters(name, it.dead);
                add("dead_letters", Problem, detail, remedy);
            }
        }
        for it in &self.projections {
            let name = &it.name;
            if let Some(fault) = &it.fault {
                let remedy = format!(
                    "fix the cause and run `sendoff projection restart {name}`, or `skip` the event"
                );
                add(
                    "projections",
                    Problem,
                    format!("projection {name} is stuck on {fault}"),
                    remedy,
                );
            } else if let (Some(reason), None) = (&it.needs_rebuild, &it.rebuild) {
                let remedy = format!("run `sendoff projection rebuild {name}`");
                add(
                    "projections",
                    Problem,
                    format!("projection {name} needs a rebuild: {reason}"),
                    remedy,
                );
            } else if it.is_paused {
                add(
                    "projections",
                    Warning,
                    format!("projection {name} is paused"),
                    format!("run `sendoff projection resume {name}`"),
                );
            }
        }
        self.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
