use clap::{Args, builder::NonEmptyStringValueParser as Filled};
use sendoff::operations::{Filter, Time};

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub(crate) struct FilterArgs {
    /// Of this topic; `*` is any one word, and a last `>` one or more
    #[arg(long, value_parser = Filled::new())]
    topic: Option<String>,

    /// With this key
    #[arg(long, value_parser = Filled::new())]
    key: Option<String>,

    /// Of this tenant
    #[arg(long, value_parser = Filled::new())]
    tenant: Option<String>,

    /// With this subject or actor
    #[arg(long, value_parser = Filled::new())]
    subject: Option<String>,

    /// From this time on: an age such as 15m, a date, or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,

    /// Before this time
    #[arg(long, value_name = "TIME")]
    until: Option<Time>,
}

impl From<FilterArgs> for Filter {
    fn from(FilterArgs { topic, key, tenant, subject, since, until }: FilterArgs) -> Self {
        Self { topic, key, tenant, subject, since, until }
    }
}
