use clap::builder::NonEmptyStringValueParser as Filled;
use sendoff::operations::{Erased, Erasure};

use crate::{
    Context, Outcome,
    terminal::{Consent, Text, row, tense},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    whose: Whose,

    /// Only of this topic or pattern, since different kinds of thing may share a key
    #[arg(long, value_parser = Filled::new())]
    topic: Option<String>,

    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Whose {
    /// The entries with this subject, and its id wherever it was the actor
    #[arg(long)]
    subject: Option<String>,

    /// The entries of this tenant
    #[arg(long)]
    tenant: Option<String>,

    /// The entries with this key
    #[arg(long)]
    key: Option<String>,
}

pub(super) async fn run(Context { servers, terminal, .. }: &Context, args: Args) -> Outcome {
    let (Whose { subject, tenant, key }, operator) = (args.whose, servers.operator().await?);
    let others =
        || tenant.map(Erasure::Tenant).unwrap_or_else(|| Erasure::Key(key.unwrap_or_default()));
    let erasure = subject.map_or_else(others, Erasure::Subject);
    let describe = |text: &mut Text, it: &Erased, run| {
        let verb = tense(run, "would erase", "erased");
        text.line(format!(
            "{verb} {} entries, and {} dead letters on brokers",
            it.entries, it.dead_letters
        ));
        it.event_types.iter().for_each(|(name, count)| row!(text, format!("  {count}"), name));
        for (place, count) in &it.dead_letters_of {
            row!(text, format!("  {count}"), format!("dead letters of {place}"));
        }
        if it.undelivered > 0 {
            text.line(format!(
                "{} of them have not been delivered, and {} never be",
                it.undelivered,
                tense(run, "would", "will")
            ));
        }
        if it.anonymised > 0 {
            text.line(format!("{verb} the actor from {} entries of others", it.anonymised));
        }
        text.line("this cannot reach:");
        it.out_of_reach.iter().for_each(|place| text.line(format!("  {place}")));
    };
    let action = async |run| operator.erase(&erasure, args.topic.as_deref(), run).await;
    terminal.carry_out(&args.consent, action, |_| true, describe).await
}
