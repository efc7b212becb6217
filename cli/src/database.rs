use clap::Args;
use sendoff::{BoxError, postgres::Postgres};

#[derive(Args)]
pub(crate) struct Database {
    /// The PostgreSQL database
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,

    /// The schema that holds the outbox
    #[arg(
        long,
        global = true,
        env = "SENDOFF_SCHEMA",
        default_value = "sendoff",
        value_name = "NAME"
    )]
    pub(crate) schema: String,
}

impl Database {
    pub(crate) async fn connect(&self) -> Result<Postgres, BoxError> {
        let url = required(&self.database_url, "--database-url", "DATABASE_URL")?;
        Ok(Postgres::builder(url).schema(&self.schema).connect().await?)
    }
}

/// clap's own error for a missing flag does not name its variable.
fn required<'a>(url: &'a Option<String>, flag: &str, variable: &str) -> Result<&'a str, String> {
    url.as_deref()
        .filter(|url| !url.is_empty())
        .ok_or_else(|| format!("pass {flag}, or set {variable}"))
}
