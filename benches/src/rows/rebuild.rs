//! Rebuilding a count and a sum for each key.

use std::time::Instant;

use anyhow::{Result, ensure};
use sendoff::{
    Event, Message,
    postgres::Sqlx,
    projection::{Coordinator, Projection, Reducer, Tx},
};
use sqlx::PgPool;

use crate::{
    database,
    workload::{KEYS, Order, rate},
};

const EVENTS: usize = 200_000;
const BASELINE_EVENTS: usize = 10_000;
const COLUMNS: &str = "key text PRIMARY KEY, orders bigint NOT NULL, bytes bigint NOT NULL";

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Totals {
    orders: usize,
    bytes: usize,
}

async fn upsert(order: &Order, connection: &mut sqlx::PgConnection) -> Result<()> {
    let upsert = "INSERT INTO totals AS t VALUES ($1, 1, $2) \
                  ON CONFLICT (key) DO UPDATE SET orders = t.orders + 1, bytes = t.bytes + $2";
    sqlx::query(upsert).bind(order.key()).bind(order.note.len() as i64).execute(connection).await?;
    Ok(())
}

pub(super) async fn handler() -> Result<f64> {
    async fn add(msg: Message<Order>, mut tx: Tx<'_, Sqlx>) -> Result<()> {
        upsert(&msg.event, &mut tx).await
    }
    rebuild(Projection::new("totals").table("totals", COLUMNS).on(add), "orders").await
}

pub(super) async fn reducer() -> Result<f64> {
    let add = |totals: Totals, msg: Message<Order>| Totals {
        orders: totals.orders + 1,
        bytes: totals.bytes + msg.event.note.len(),
    };
    let reducer = Reducer::new("totals").on(|order: &Order| order.key().unwrap_or_default(), add);
    rebuild(Projection::new("totals").reducer(reducer), "(state ->> 'orders')::bigint").await
}

/// From the request until the shadow is swapped in.
async fn rebuild(projection: Projection<Sqlx>, orders: &str) -> Result<f64> {
    let ((client, store), pool) = (database::backlog(EVENTS).await?, pool().await?);
    projection.migrate(&store, &pool).await?;
    let coordinator = Coordinator::builder(&store, pool.clone(), projection).build().await?;
    // As if it had followed these events already, so that only the rebuild applies them.
    client.execute("UPDATE sendoff.progress SET position = $1", &[&(EVENTS as i64)]).await?;

    let began = Instant::now();
    let rebuilding = coordinator.handle().rebuild().await?;
    coordinator.run_until(rebuilding.finished()).await?;
    let rate = rate(EVENTS, began);
    check(&pool, orders, EVENTS).await.map(|()| rate)
}

/// Reads in batches, and applies each event in a transaction of its own, with its checkpoint.
pub(super) async fn one_by_one() -> Result<f64> {
    let ((client, _), pool) = (database::backlog(BASELINE_EVENTS).await?, pool().await?);
    let tables = format!(
        "CREATE TABLE bench.totals ({COLUMNS}); CREATE TABLE bench.checkpoint AS SELECT 0::bigint AS seq"
    );
    client.batch_execute(&tables).await?;

    let (mut connection, began) = (pool.acquire().await?, Instant::now());
    for after in (0..BASELINE_EVENTS as i64).step_by(1000) {
        let read =
            "SELECT seq, payload FROM sendoff.entries WHERE seq > $1 ORDER BY seq LIMIT 1000";
        for row in client.query(read, &[&after]).await? {
            let mut tx = sqlx::Connection::begin(&mut *connection).await?;
            upsert(&serde_json::from_slice(row.get(1))?, &mut tx).await?;
            sqlx::query("UPDATE checkpoint SET seq = $1")
                .bind(row.get::<_, i64>(0))
                .execute(&mut *tx)
                .await?;
            tx.commit().await?;
        }
    }
    let rate = rate(BASELINE_EVENTS, began);
    check(&pool, "orders", BASELINE_EVENTS).await.map(|()| rate)
}

async fn pool() -> Result<PgPool> {
    Ok(PgPool::connect(&format!(
        "{}?options=-csearch_path%3Dbench",
        std::env::var("DATABASE_URL")?
    ))
    .await?)
}

async fn check(pool: &PgPool, orders: &str, events: usize) -> Result<()> {
    let right = sqlx::AssertSqlSafe(format!(
        "SELECT count(*) FROM totals WHERE {orders} = {}",
        events / KEYS
    ));
    ensure!(
        sqlx::query_scalar::<_, i64>(right).fetch_one(pool).await? == KEYS as i64,
        "the model is wrong"
    );
    Ok(())
}
