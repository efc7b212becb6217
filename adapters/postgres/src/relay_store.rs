use std::time::Duration;

use async_trait::async_trait;
use sendoff_outbox::{Batch, Error, Lease, Position, ReadLimit, internal::cause_of};
use sendoff_relay::{
    DeadEntry, Due, DueCursor, Held, Outcome, Progress, Pruned, RelayStore, Resumed, Status,
    WaitingTopic,
};
use serde_json::{Map, Value, json};
use tokio_postgres::{Row, types::Type};

use crate::{
    Postgres,
    errors::unexpected_answer,
    groups,
    operations::NO_REASON,
    rows::{self, attempts, bigint, bigints, entry_columns, seconds, unsigned},
};

#[async_trait]
impl RelayStore for Postgres {
    async fn resume(&self, lease: &Lease) -> Result<Resumed, Error> {
        let resume = "
            SELECT ARRAY(SELECT DISTINCT key FROM @schema@.held WHERE follower = $1 AND key IS NOT NULL),
                   ARRAY(SELECT position FROM @schema@.held WHERE position > $2 AND follower = $1
                         UNION
                         SELECT generate_series(lower(run), upper(run) - 1)
                         FROM @schema@.outcomes, unnest(positions * multirange(int8range($2 + 1, NULL))) run
                         WHERE positions && int8range($2 + 1, NULL) AND follower = $1)";
        let position = bigint(lease.position);
        let params = [(&lease.follower as _, Type::TEXT), (&position as _, Type::INT8)];
        let row = self.0.connections.query_one(resume, &params).await?;
        Ok(Resumed {
            held_keys: row.get(0),
            handled_ahead: row.get::<_, Vec<i64>>(1).into_iter().map(i64::cast_unsigned).collect(),
            waiting_topics: self.waiting_topics(&lease.follower).await?,
        })
    }

    async fn save(&self, lease: &Lease, progress: &Progress) -> Result<Vec<String>, Error> {
        let save = "SELECT * FROM @schema@.save($1, $2, $3, $4, $5, $6::jsonb)";
        let [epoch, position, claimed] =
            [lease.epoch, progress.position, progress.claimed].map(bigint);
        let (seconds, changes) = (lease.ttl.as_secs_f64(), changes(progress).to_string());
        let params = [
            (&lease.follower as _, Type::TEXT),
            (&epoch as _, Type::INT8),
            (&seconds as _, Type::FLOAT8),
            (&position as _, Type::INT8),
            (&claimed as _, Type::INT8),
            (&changes as _, Type::TEXT),
        ];
        Ok(self.0.connections.query(save, &params).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn due(
        &self,
        relay: &str,
        cursor: DueCursor,
        skip: &[Position],
        limit: ReadLimit,
    ) -> Result<Due, Error> {
        let due = concat!(
            "SELECT at_position, ",
            entry_columns!(),
            ", spent, is_in_line, next_cursor, next_in
             FROM @schema@.due($1, $2, $3, $4, $5) WITH ORDINALITY
             LEFT JOIN LATERAL (SELECT * FROM @schema@.entries WHERE seq = at_seq OFFSET 0) e ON true
             ORDER BY ordinality"
        );
        let skip: Vec<_> = skip.iter().copied().map(bigint).collect();
        let (entries, bytes) = bigints(limit);
        let params = [
            (&relay as _, Type::TEXT),
            (&&cursor.0[..] as _, Type::INT8_ARRAY),
            (&skip as _, Type::INT8_ARRAY),
            (&entries as _, Type::INT8),
            (&bytes as _, Type::INT8),
        ];
        let mut rows = self.0.connections.query(due, &params).await?;
        let last = rows.pop().ok_or_else(unexpected_answer)?;
        let cursor = last
            .try_get::<_, Vec<i64>>("next_cursor")
            .ok()
            .and_then(|cursor| cursor.try_into().ok());
        let held = |row: &Row| Held {
            record: rows::record(row),
            attempts: attempts(row, "spent"),
            is_in_line: row.get("is_in_line"),
        };
        Ok(Due {
            entries: rows.iter().map(held).collect(),
            cursor: DueCursor(cursor.ok_or_else(unexpected_answer)?),
            next_in: seconds(&last, "next_in"),
        })
    }

    async fn read_topic(
        &self,
        relay: &str,
        topic: &str,
        after: Position,
        until: Position,
        limit: ReadLimit,
    ) -> Result<Batch, Error> {
        let read = concat!(
            "SELECT position, ",
            entry_columns!(),
            " FROM @schema@.read_topic($1, $2, $3, $4, $5, $6)"
        );
        let (after, until, (entries, bytes)) = (bigint(after), bigint(until), bigints(limit));
        let mut params = vec![(&relay as _, Type::TEXT), (&topic as _, Type::TEXT)];
        params.extend([&after, &until, &entries, &bytes].map(|value| (value as _, Type::INT8)));
        rows::batch(self.0.connections.query(read, &params).await?)
    }

    async fn status(&self, relay: &str) -> Result<Status, Error> {
        let status = "SELECT * FROM @schema@.status($1)";
        let counts = self.0.connections.query_one(status, &[(&relay, Type::TEXT)]).await?;
        Ok(Status {
            pending: unsigned(&counts, 0),
            claiming: unsigned(&counts, 1),
            published: unsigned(&counts, 2),
            dead: unsigned(&counts, 3),
            oldest_pending: seconds(&counts, "oldest"),
            waiting_topics: self.waiting_topics(relay).await?,
        })
    }

    async fn dead(&self, relay: &str, limit: usize) -> Result<Vec<DeadEntry>, Error> {
        let dead = "
            SELECT e.id, e.topic, e.key, h.attempts, coalesce(h.last_error, '')
            FROM @schema@.held h JOIN @schema@.entries e USING (seq)
            WHERE h.follower = $1 AND h.dead ORDER BY h.position LIMIT $2";
        let rows = self
            .0
            .connections
            .query(dead, &[(&relay, Type::TEXT), (&bigint(limit), Type::INT8)])
            .await?;
        let entry = |row: &Row| DeadEntry {
            id: row.get(0),
            topic: row.get(1),
            key: row.get(2),
            attempts: attempts(row, "attempts"),
            error: row.get(4),
        };
        Ok(rows.iter().map(entry).collect())
    }

    async fn retry(&self, relay: &str, id: &str) -> Result<bool, Error> {
        self.decide("SELECT @schema@.retry($1, $2)", relay, id).await
    }

    async fn discard(&self, relay: &str, id: &str) -> Result<bool, Error> {
        self.decide("SELECT @schema@.discard($1, $2)", relay, id).await
    }

    async fn prune(
        &self,
        follower: &str,
        retention: Duration,
        after: Position,
    ) -> Result<Pruned, Error> {
        let (is_group, seconds) = (follower.starts_with(groups::PREFIX), retention.as_secs_f64());
        let prune = format!("SELECT * FROM @schema@.prune({is_group}, {seconds}, {after})");
        let (entries, continue_after) = self.0.connections.run_alone(&prune).await?;
        Ok(Pruned { entries, continue_after })
    }

    async fn keep_up(&self) -> Result<bool, Error> {
        Ok(self.0.connections.run_alone("SELECT @schema@.keep_up()::integer, NULL").await?.0 == 1)
    }
}

impl Postgres {
    async fn waiting_topics(&self, relay: &str) -> Result<Vec<WaitingTopic>, Error> {
        let waiting = "SELECT topic, position, reason FROM @schema@.waiting_topics WHERE follower = $1 ORDER BY topic";
        let rows = self.0.connections.query(waiting, &[(&relay, Type::TEXT)]).await?;
        let topic = |row: &Row| WaitingTopic {
            topic: row.get(0),
            position: unsigned(row, 1),
            reason: row.get(2),
        };
        Ok(rows.iter().map(topic).collect())
    }

    async fn decide(&self, call: &str, relay: &str, id: &str) -> Result<bool, Error> {
        Ok(self
            .0
            .connections
            .query_one(call, &[(&id, Type::TEXT), (&relay, Type::TEXT)])
            .await?
            .get(0))
    }
}

/// The lists of `progress` that are not empty, as the `save` function reads them.
fn changes(progress: &Progress) -> Value {
    let mut changes = Map::new();
    let mut add = |name: &str, items: Vec<Value>| {
        if !items.is_empty() {
            changes.insert(name.to_owned(), items.into());
        }
    };
    let holds =
        progress.holds.iter().map(|hold| json!({ "position": hold.position, "id": hold.id }));
    add("holds", holds.collect());
    let failures = progress.failures.iter().map(|failure| {
        json!({
            "position": failure.position,
            "attempts": failure.attempts.min(i32::MAX.cast_unsigned()),
            "retry_in": failure.retry_in.map(|delay| delay.as_secs_f64()),
            "error": failure.error,
            "reason": failure.reason,
            "cause": failure.retry_in.is_none().then(|| cause_of(failure.reason.unwrap_or(NO_REASON), &failure.error)),
            "leaves_line": failure.leaves_line,
        })
    });
    add("failures", failures.collect());
    add("releases", progress.releases.iter().map(|position| json!(position)).collect());
    let outcomes = progress.outcomes.iter().map(|(position, outcome)| {
        let outcome = match outcome {
            Outcome::Dropped => "dropped",
            Outcome::JournalOnly => "journal_only",
        };
        json!({ "position": position, "outcome": outcome })
    });
    add("outcomes", outcomes.collect());
    let waiting = progress.waiting_topics.iter().map(|WaitingTopic { topic, position, reason }| {
        json!({ "topic": topic, "position": position, "reason": reason })
    });
    add("waiting_topics", waiting.collect());
    add("recovered_topics", progress.recovered_topics.iter().map(|topic| json!(topic)).collect());
    changes.into()
}
