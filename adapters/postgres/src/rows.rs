//! From the journal's rows to records.

use std::time::Duration;

use sendoff_outbox::{
    Batch, BoxError, Entry, Error, Position, ReadLimit, Record, StoredEntry, Unreadable,
};
use serde::de::DeserializeOwned;
use tokio_postgres::Row;

use crate::errors::unexpected_answer;

/// What follows the position in each row that [`record`] reads.
macro_rules! entry_columns {
    () => {
        "id, event_type, topic, key, aggregate_type, metadata::text, principal::text, \
         observability::text, occurred_at, created_at, version, payload, content_type, ingested"
    };
}
pub(crate) use entry_columns;

/// A position or count as PostgreSQL's `bigint`.
pub(crate) fn bigint(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn bigints(limit: ReadLimit) -> (i64, i64) {
    (bigint(limit.entries.max(1)), bigint(limit.bytes))
}

pub(crate) fn unsigned(row: &Row, column: usize) -> u64 {
    row.get::<_, i64>(column).try_into().unwrap_or(0)
}

pub(crate) fn attempts(row: &Row, column: &str) -> u32 {
    row.get::<_, i32>(column).try_into().unwrap_or(0)
}

pub(crate) fn seconds(row: &Row, column: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(row.get::<_, Option<f64>>(column)?).ok()
}

/// Reads entries in any order, and a last row with only the position where the read ended.
pub(crate) fn batch(mut rows: Vec<Row>) -> Result<Batch, Error> {
    let through = unsigned(&rows.pop().ok_or_else(unexpected_answer)?, 0);
    let mut records: Vec<_> = rows.iter().map(record).collect();
    records.sort_unstable_by_key(|record| record.position);
    Ok(Batch { records, through })
}

pub(crate) fn record(row: &Row) -> Record {
    let position: Position = unsigned(row, 0);
    let entry = entry(row).map_err(|error| {
        let text = |column| row.try_get::<_, Option<String>>(column).ok().flatten();
        Box::new(Unreadable {
            id: text(1).unwrap_or_default(),
            topic: text(3).unwrap_or_default(),
            key: text(4),
            error: format!("the stored entry is invalid: {error}"),
        })
    });
    Record { position, entry }
}

fn entry(row: &Row) -> Result<Entry, BoxError> {
    let (event_type, topic): (&str, &str) = (row.try_get(2)?, row.try_get(3)?);
    Ok(Entry::try_from(StoredEntry {
        id: row.try_get(1)?,
        event_type: event_type.to_owned(),
        topic: (topic != event_type).then(|| topic.to_owned()),
        key: row.try_get(4)?,
        aggregate_type: row.try_get(5)?,
        metadata: json(row, 6)?,
        principal: json(row, 7)?,
        observability: json(row, 8)?,
        occurred_at: row.try_get(9)?,
        created_at: row.try_get(10)?,
        version: row.try_get::<_, i32>(11)?.cast_unsigned(),
        payload: row.try_get(12)?,
        content_type: row.try_get(13)?,
        is_ingested: row.try_get(14)?,
    })?)
}

fn json<T: DeserializeOwned + Default>(row: &Row, column: usize) -> Result<T, BoxError> {
    let Some(text) = row.try_get(column)? else { return Ok(T::default()) };
    // serde's own text would quote the value.
    let invalid =
        |_| format!("its {} is not an object of valid strings", row.columns()[column].name());
    Ok(serde_json::from_str(text).map_err(invalid)?)
}
