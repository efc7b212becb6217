//! Each wrong use sits beside a right one in the same frame, so it can only fail for its own line.

macro_rules! pair {
    ($name:ident, right: $right:literal, wrong: $wrong:literal) => {
        #[doc = pair!(@code "no_run", $right)]
        #[doc = pair!(@code "compile_fail", $wrong)]
        mod $name {}
    };
    (@code $mode:literal, $line:literal) => {
        concat!(
            "```", $mode, "\n",
            "use sendoff::{*, adapter::*, memory::*, postgres::*};\n",
            "async fn frame(\n",
            "    outbox: Outbox, entry: Entry, stored: StoredEntry, principal: Principal, store: Postgres,\n",
            "    mut pool: sqlx::PgPool, mut client: tokio_postgres::Client, mut pooled: deadpool_postgres::Object,\n",
            "    outcome: DeliveryOutcome,\n",
            ") -> Result<(), BoxError> {\n",
            "    let answer = async |_: Disposition| Ok::<_, Error>(());\n",
            $line, ";\n Ok(())\n}\nfn main() {}\n```"
        )
    };
}

pair!(an_entry_has_no_literal,
    right: "Entry::try_from(stored)?",
    wrong: "Entry { fields: stored.into(), failure_policy: None }");
pair!(an_entry_has_no_open_fields,
    right: "let _ = entry.id()",
    wrong: "let _ = &entry.fields.id");
pair!(an_entry_has_no_default,
    right: "<Principal as Default>::default()",
    wrong: "<Entry as Default>::default()");
pair!(an_entry_is_not_deserialised,
    right: "serde_json::from_str::<String>(\"\")?",
    wrong: "serde_json::from_str::<Entry>(\"\")?");
pair!(the_builder_takes_no_principal,
    right: "Entry::raw(\"t\", \"{}\").key(\"k\").build()?",
    wrong: "Entry::raw(\"t\", \"{}\").principal(principal).build()?");
pair!(an_sqlx_pool_is_not_a_transaction,
    right: "outbox.emit_entry(&mut pool.begin().await?, entry).await?",
    wrong: "outbox.emit_entry(&mut pool, entry).await?");
pair!(an_sqlx_connection_is_not_a_transaction,
    right: "outbox.emit_entry(&mut sqlx::Connection::begin(&mut *pool.acquire().await?).await?, entry).await?",
    wrong: "outbox.emit_entry(&mut *pool.acquire().await?, entry).await?");
pair!(a_client_is_not_a_transaction,
    right: "outbox.emit_entry(&mut client.transaction().await?, entry).await?",
    wrong: "outbox.emit_entry(&mut client, entry).await?");
pair!(a_pooled_client_is_not_a_transaction,
    right: "outbox.emit_entry(&mut pooled.transaction().await?, entry).await?",
    wrong: "outbox.emit_entry(&mut pooled, entry).await?");
pair!(a_durable_outbox_takes_no_memory_store,
    right: "Outbox::new(&store)",
    wrong: "Outbox::new(&MemoryStore::new())");
pair!(a_delivery_is_settled_once,
    right: "outcome.settle(answer).await?",
    wrong: "outcome.settle(answer).await?; outcome.settle(answer).await?");
