use std::io::Write;

use clap::Subcommand;
use sendoff::postgres::{MigrationStatus, Postgres};
use serde_json::json;

use crate::{Context, Outcome, Unwell};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create the schema, or bring it up to date
    Run {
        /// Only say how many migrations would run
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the schema's version
    Status {
        /// Exit with 3 unless this sendoff can run on it
        #[arg(long)]
        check: bool,
    },
    /// Print the migrations as SQL for another tool, to run in one transaction
    Sql {
        /// Only those after this version
        #[arg(long, value_name = "VERSION", default_value_t = 0)]
        after: u32,
    },
}

impl Command {
    pub(super) async fn run(self, Context { servers, terminal, .. }: &Context) -> Outcome {
        let schema = &servers.schema;
        match self {
            Self::Run { dry_run } => {
                let store = servers.connect().await?;
                let (verb, count) = if dry_run {
                    let MigrationStatus { version, latest, .. } = store.migration_status().await?;
                    ("would apply", latest.saturating_sub(version) as usize)
                } else {
                    ("applied", store.migrate().await?)
                };
                terminal.show(&json!({ "migrations": count }), |text, _| match count {
                    0 => text.line(format!("the schema `{schema}` is up to date")),
                    1 => text.line(format!("{verb} 1 migration to the schema `{schema}`")),
                    _ => text.line(format!("{verb} {count} migrations to the schema `{schema}`")),
                })
            }
            Self::Status { check } => {
                let status = servers.connect().await?.migration_status().await?;
                terminal.show(
                    &status,
                    |text, MigrationStatus { version, latest, is_usable, .. }| {
                        let verdict = match (is_usable, version < latest) {
                            (true, _) => "up to date",
                            (_, true) => "pending; run `sendoff migrate run`",
                            _ => "too new; upgrade sendoff",
                        };
                        text.line(format!(
                            "the schema `{schema}` is at version {version} of {latest}: {verdict}"
                        ));
                    },
                )?;
                if check && !status.is_usable { Err(Unwell.into()) } else { Ok(()) }
            }
            Self::Sql { after } => {
                let sql = Postgres::migration_sql(schema, after)?;
                if terminal.json {
                    return terminal.show(&json!({ "sql": sql }), |_, _| {});
                }
                Ok(std::io::stdout().write_all(sql.as_bytes())?)
            }
        }
    }
}
