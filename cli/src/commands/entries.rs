use std::time::Duration;

use clap::Args;
use sendoff::operations::{Filter, Listed, Page, Query, Stage, Story};

use crate::{
    Context, Outcome,
    filters::FilterArgs,
    terminal::{Text, note, or_dash, row},
};

const TAIL_POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(crate) struct ListArgs {
    /// In this state: scheduled, pending, claiming, published or dead
    #[arg(long)]
    state: Option<Stage>,

    /// States as this relay, or group that follows the journal, sees them
    #[arg(long, value_name = "NAME")]
    relay: Option<String>,

    /// The most entries, up to 1,000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 50)]
    limit: usize,

    /// Go on where the last page ended
    #[arg(long)]
    cursor: Option<u64>,

    #[command(flatten)]
    filter: FilterArgs,
}

pub(super) async fn list(Context { servers, terminal, .. }: &Context, args: ListArgs) -> Outcome {
    let (ListArgs { state, relay, limit, cursor, filter }, operator) =
        (args, servers.operator().await?);
    let query = Query { filter: filter.into(), state, follower: relay, cursor, limit };
    let mut page = operator.list(&query).await?;
    while page.entries.len() < limit && page.next.is_some() {
        let rest = Query { cursor: page.next, limit: limit - page.entries.len(), ..query.clone() };
        let Page { entries, next, .. } = operator.list(&rest).await?;
        page.entries.extend(entries);
        page.next = next;
    }
    terminal.show(&page, |text, page| {
        if page.entries.is_empty() {
            return text.line("no entry fits");
        }
        row!(text, "ID", "POSITION", "STATE", "WRITTEN", "TOPIC", "KEY", "TENANT", "NOTE");
        page.entries.iter().for_each(|entry| line(text, entry, &entry.created_at.relative()));
    })?;
    page.next
        .filter(|_| !terminal.json)
        .into_iter()
        .for_each(|next| note(&format!("for older ones, add --cursor {next}")));
    Ok(())
}

pub(super) async fn tail(Context { servers, terminal, .. }: &Context, filter: Filter) -> Outcome {
    let operator = servers.operator().await?;
    let mut cursor = operator.tail(&filter, None).await?.next;
    note(&format!("following from position {}", or_dash(cursor)));
    loop {
        match operator.tail(&filter, cursor).await {
            Ok(page) if page.next != cursor => {
                for entry in &page.entries {
                    terminal.show(entry, |text, entry| {
                        line(text, entry, &entry.created_at.to_string())
                    })?;
                }
                cursor = page.next;
            }
            Ok(_) => tokio::time::sleep(TAIL_POLL).await,
            Err(error) => {
                note(&format!("error: {error}"));
                tokio::time::sleep(10 * TAIL_POLL).await;
            }
        }
    }
}

fn line(text: &mut Text, it: &Listed, written: &str) {
    let due = it.deliver_at.map(|at| format!("due {}", at.relative()));
    let (position, key, tenant) =
        (or_dash(it.position), or_dash(it.key.as_ref()), or_dash(it.tenant.as_ref()));
    row!(
        text,
        it.id,
        position,
        it.state,
        written,
        it.topic,
        key,
        tenant,
        or_dash(it.last_error.clone().or(due))
    );
}

pub(super) async fn show(Context { servers, terminal, .. }: &Context, id: &str) -> Outcome {
    terminal.show(&servers.operator().await?.story(id).await?, tell)
}

fn tell(text: &mut Text, story: &Story) {
    let it = &story.entry;
    row!(text, "id", it.id);
    row!(text, "type", format!("{}, version {}", it.event_type, it.version));
    row!(text, "topic", it.topic);
    row!(text, "key", or_dash(it.key.as_ref()));
    row!(text, "position", or_dash(it.position));
    row!(
        text,
        if it.ingested { "ingested" } else { "written" },
        format!("{}, {}", it.created_at, it.created_at.relative())
    );
    row!(text, "occurred", it.occurred_at);
    for (name, value) in it.principal.iter().chain(&it.observability) {
        row!(text, name, value);
    }
    for (name, value) in &it.metadata {
        row!(text, format!("metadata.{name}"), value);
    }

    text.gap();
    let error = |text: &mut Text, error: Option<&String>| {
        error.into_iter().for_each(|it| row!(text, "", "", format!("error: {it}")))
    };
    for it in &story.deliveries {
        let failures = if it.attempts > 0 && it.state != Stage::Dead {
            format!(", after {} failed", it.attempts)
        } else {
            String::new()
        };
        row!(text, format!("{} {}", it.kind, it.name), it.state, it.summary() + &failures);
        error(text, it.last_error.as_ref());
    }
    for group in &story.handled_by {
        row!(text, format!("group {group}"), "handled", "recorded in its inbox");
    }
    for it in &story.dead_letters {
        let how =
            format!("dead-lettered on {}: {}, attempts: {}", it.transport, it.reason, it.attempts);
        row!(text, format!("group {}", it.holder), "dead", how);
        error(text, Some(&it.error));
    }
    for it in &story.projections {
        row!(
            text,
            format!("projection {}", it.name),
            it.progress,
            it.error.as_deref().unwrap_or_default()
        );
    }
    if !story.not_searched.is_empty() {
        text.line(format!(
            "dead letters not searched to the end: {}; try `sendoff dlq show`",
            story.not_searched.join(", ")
        ));
    }
    it.payload.iter().for_each(|payload| text.payload(payload));
}
