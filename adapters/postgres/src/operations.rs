//! What `sendoff-operations` asks of the database. Not part of the public API.

use sendoff_consumer::{DeadLetter, Decision};
use sendoff_outbox::{Error, RawMessage, Record};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_postgres::{Row, types::Type};

use crate::{
    Postgres,
    errors::unexpected_answer,
    rows::{self, entry_columns},
};

const DEAD: &str = concat!(
    "SELECT position, ",
    entry_columns!(),
    ", attempts, reason, last_error, failed_at
     FROM (SELECT position, seq, attempts, reason, last_error, failed_at FROM @schema@.held
           WHERE follower = $1 AND dead AND position > $2 AND ($3 IS NULL OR cause = $3)
             AND ($4 = '{}' OR position = ANY (ARRAY(
                 SELECT @schema@.position_of(seq) FROM @schema@.entries WHERE id = ANY ($4))))
           ORDER BY position LIMIT 50) h,
          LATERAL (SELECT * FROM @schema@.entries WHERE seq = h.seq OFFSET 0) e
     ORDER BY position"
);
const DECIDE: &str = "SELECT (SELECT count(@schema@.retry(id, $1)) FROM unnest($2) id),
                             (SELECT count(@schema@.discard(id, $1)) FROM unnest($3) id)";

#[doc(hidden)]
impl Postgres {
    /// Calls the function `op_<name>`.
    pub async fn operate<T: DeserializeOwned>(
        &self,
        name: &'static str,
        arguments: Value,
    ) -> Result<T, Error> {
        let (call, arguments) =
            (format!("SELECT @schema@.op_{name}($1::jsonb)::text"), arguments.to_string());
        if arguments.contains(r"\u0000") && arguments.replace(r"\\", "").contains(r"\u0000") {
            return Err(Error::Config("no stored text holds a NUL; leave it out".to_owned()));
        }
        let row = self.0.connections.query_one(&call, &[(&arguments, Type::TEXT)]).await?;
        // serde's own text would quote the value.
        serde_json::from_str(row.get::<_, Option<_>>(0).unwrap_or("null"))
            .map_err(|_| unexpected_answer())
    }

    /// The entries with these seqs, in that order.
    pub async fn records(&self, seqs: &[i64]) -> Result<Vec<Record>, Error> {
        let read = concat!(
            "SELECT 0::bigint, ",
            entry_columns!(),
            " FROM @schema@.entries WHERE seq = ANY ($1) ORDER BY seq"
        );
        let rows = self.0.connections.query(read, &[(&seqs, Type::INT8_ARRAY)]).await?;
        Ok(rows.iter().map(rows::record).collect())
    }

    /// Shows `decide` a relay's or group's dead entries, or those with this cause or one of these ids.
    pub async fn sift_dead(
        &self,
        follower: &str,
        cause: Option<&str>,
        ids: &[String],
        decide: &mut (dyn for<'a> FnMut(&'a DeadLetter) -> Decision + Send),
    ) -> Result<(), Error> {
        let (connections, mut after) = (&self.0.connections, Some(0_i64));
        while let Some(position) = after {
            let params = [
                (&follower as _, Type::TEXT),
                (&position as _, Type::INT8),
                (&cause as _, Type::TEXT),
                (&ids as _, Type::TEXT_ARRAY),
            ];
            let rows = connections.query(DEAD, &params).await?;
            after = rows.last().map(|row| row.get(0));
            let (mut redriven, mut discarded) = (Vec::new(), Vec::new());
            for letter in rows.iter().map(|row| dead_letter(follower, row)) {
                match decide(&letter) {
                    Decision::Keep => {}
                    Decision::Redrive => redriven.push(letter.message.id),
                    Decision::Discard => discarded.push(letter.message.id),
                    Decision::Stop => {
                        after = None;
                        break;
                    }
                }
            }
            if redriven.len() + discarded.len() > 0 {
                let params = [
                    (&follower as _, Type::TEXT),
                    (&redriven as _, Type::TEXT_ARRAY),
                    (&discarded as _, Type::TEXT_ARRAY),
                ];
                connections.query(DECIDE, &params).await?;
            }
        }
        Ok(())
    }
}

fn dead_letter(follower: &str, row: &Row) -> DeadLetter {
    let message = match rows::record(row).entry {
        Ok(entry) => RawMessage::of(&entry),
        Err(row) => RawMessage { topic: row.topic, id: Some(row.id), ..RawMessage::default() },
    };
    DeadLetter {
        message,
        group: follower.trim_start_matches(crate::groups::PREFIX).to_owned(),
        reason: row.get::<_, Option<_>>("reason").unwrap_or_else(|| NO_REASON.to_owned()),
        error: row.get::<_, Option<_>>("last_error").unwrap_or_default(),
        attempts: rows::attempts(row, "attempts"),
        failed_at: row.get("failed_at"),
    }
}

/// The reason of a dead entry that no consumer has given one.
pub(crate) const NO_REASON: &str = "undeliverable";
