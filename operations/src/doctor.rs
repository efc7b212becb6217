//! Checks of the servers and their settings.

use std::time::Duration;

use sendoff_outbox::Error;
use serde::Deserialize;
use serde_json::json;

use crate::{Finding, Operator, Severity, span};

#[derive(Deserialize)]
struct Checkup {
    role: String,
    is_standby: bool,
    unsafe_settings: Vec<String>,
    may_write: bool,
    may_follow: bool,
    may_operate: bool,
    long_transactions: Vec<LongTransaction>,
    sees_all_sessions: bool,
}

#[derive(Deserialize)]
struct LongTransaction {
    pid: i32,
    role: String,
    application: String,
    seconds: f64,
}

impl Operator {
    /// Checks the servers, their settings and all that the [`overview`](Self::overview) does. A
    /// transaction is long once it has been open for `long`.
    pub async fn doctor(&self, long: Duration) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Err(error) = self.check_journal(long, &mut findings).await {
            let check = match &error {
                Error::Schema(_) => "schema",
                _ if error.to_string().contains("permission denied") => "rights",
                _ => "postgres",
            };
            findings.push(Finding::failed(check, &error));
            findings.extend(self.broker_groups().await.1);
        }
        for broker in &self.brokers {
            fine_unless_found(&mut findings, broker.kind(), "it answers");
        }
        if let Some(claimer) = &self.claimer {
            match claimer.hazards().await {
                Ok(hazards) => findings.extend(
                    hazards
                        .into_iter()
                        .map(|it| Finding::new("claims", Severity::Warning, it.problem, it.remedy)),
                ),
                Err(error) => findings.push(Finding::failed("claims", &error)),
            }
            fine_unless_found(&mut findings, "claims", "the store answers, and keeps them");
        }
        findings
    }

    async fn check_journal(
        &self,
        long: Duration,
        findings: &mut Vec<Finding>,
    ) -> Result<(), Error> {
        self.store.check_schema().await?;
        let version = self.store.migration_status().await?.version;
        let it: Checkup =
            self.store.operate("checkup", json!({ "long_seconds": long.as_secs_f64() })).await?;
        if it.is_standby {
            findings.push(Finding::new(
                "postgres",
                Severity::Warning,
                "this server is a standby",
                "use the primary's URL to change anything",
            ));
        }
        for setting in &it.unsafe_settings {
            let detail = format!("`{setting}` is off, so a crash can lose committed entries");
            findings.push(Finding::new(
                "postgres",
                Severity::Warning,
                detail,
                format!("set `{setting} = on`"),
            ));
        }
        fine_unless_found(findings, "postgres", "it answers, and commits durably");
        findings.push(Finding::fine("schema", format!("it is at version {version}")));

        let rights = [
            (it.may_write, "emit"),
            (it.may_follow, "relay, replay, prune and erase"),
            (it.may_operate, "retry and steer projections"),
        ];
        let those =
            |has| Vec::from_iter(rights.iter().filter(|it| it.0 == has).map(|it| it.1)).join("; ");
        findings.push(if it.may_operate {
            Finding::fine("rights", format!("the role {} may {}", it.role, those(true)))
        } else {
            let detail = format!("the role {} may not {}", it.role, those(false));
            Finding::new(
                "rights",
                Severity::Warning,
                detail,
                "grant what the manual's page on PostgreSQL lists for its job",
            )
        });

        for LongTransaction { pid, role, application, seconds } in &it.long_transactions {
            let detail = format!(
                "the session {pid} of {role} ({application}) has had a transaction open for {}, which holds back vacuum and its own entries",
                span(*seconds)
            );
            findings.push(Finding::new(
                "transactions",
                Severity::Warning,
                detail,
                format!("end it, at worst with `SELECT pg_terminate_backend({pid})`"),
            ));
        }
        let seen = if it.sees_all_sessions { "none" } else { "none of this role's" };
        fine_unless_found(
            findings,
            "transactions",
            format!("{seen} has been open for {}", span(long.as_secs_f64())),
        );

        findings.extend(self.overview(None).await?.findings);
        for (check, detail) in [
            ("followers", "all are running"),
            ("bindings", "no topic waits, and no queue is missing"),
            ("dead_entries", "no relay has any"),
            (
                "dead_letters",
                if self.brokers.is_empty() {
                    "none in PostgreSQL; no broker was given"
                } else {
                    "none was found"
                },
            ),
            ("projections", "none is stuck"),
        ] {
            fine_unless_found(findings, check, detail);
        }
        Ok(())
    }
}

fn fine_unless_found(findings: &mut Vec<Finding>, check: &'static str, detail: impl Into<String>) {
    if !findings.iter().any(|finding| finding.check == check) {
        findings.push(Finding::fine(check, detail));
    }
}
