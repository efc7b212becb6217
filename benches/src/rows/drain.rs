//! A backlog to a publisher that only checks it.

use std::time::Instant;

use anyhow::Result;

use crate::{
    database,
    workload::{Arrivals, rate},
};

const BACKLOG: usize = 200_000;

/// The same columns and rows as the journal, with the one index that claiming needs.
const STATUS_COLUMN_OUTBOX: &str = "
    CREATE TABLE bench.outbox AS
    SELECT seq, occurred_at, created_at, version, id, event_type, topic, key, aggregate_type, metadata::text,
           principal::text, observability::text, payload, 'pending' AS status, NULL::timestamptz AS changed_at
    FROM sendoff.entries ORDER BY seq;
    ALTER TABLE bench.outbox ADD PRIMARY KEY (seq);
    CREATE INDEX ON bench.outbox (seq) WHERE status = 'pending'";
const CLAIM: &str = "
    UPDATE bench.outbox SET status = 'claiming', changed_at = now()
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM bench.outbox WHERE status = 'pending'
                            ORDER BY seq LIMIT 1000 FOR UPDATE SKIP LOCKED))
    RETURNING *";
const MARK: &str =
    "UPDATE bench.outbox SET status = 'published', changed_at = now() WHERE seq = ANY ($1)";

pub(super) async fn journal() -> Result<f64> {
    let ((_, store), arrivals) = (database::backlog(BACKLOG).await?, Arrivals::expect(BACKLOG));
    let rate = database::drain(&store, &arrivals, BACKLOG, arrivals.complete()).await?;
    arrivals.check().map(|()| rate)
}

/// Marks each batch on a second connection while it claims the next.
pub(super) async fn status_column() -> Result<f64> {
    let ((claimer, _), marker) = (database::backlog(BACKLOG).await?, database::connect().await?);
    claimer.batch_execute(STATUS_COLUMN_OUTBOX).await?;
    database::settle(&claimer).await?;
    let (claim, mark) = (claimer.prepare(CLAIM).await?, marker.prepare(MARK).await?);
    let (arrivals, began) = (Arrivals::expect(BACKLOG), Instant::now());
    let mut published: Vec<i64> = Vec::new();
    loop {
        let marked = async { marker.execute(&mark, &[&published]).await };
        let (mut rows, _) = tokio::try_join!(claimer.query(&claim, &[]), marked)?;
        if rows.is_empty() {
            let rate = rate(BACKLOG, began);
            return arrivals.check().map(|()| rate);
        }
        rows.sort_by_cached_key(|row| row.get::<_, i64>(0));
        arrivals.note(rows.iter().map(|row| row.get(12)));
        published = rows.iter().map(|row| row.get(0)).collect();
    }
}
