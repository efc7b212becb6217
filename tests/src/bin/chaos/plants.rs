//! Bugs that outboxes have had, to show that the checker finds them.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sendoff::{
    Error,
    adapter::{Claim, Claimer, Ticket, async_trait},
    redis::RedisClaimer,
};
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Plant {
    /// Followers go by the sequence, and never look back for a late commit
    PlainCursor,
    /// A message is acknowledged before its claim is committed
    EarlyAck,
    /// A follower that has lost its lease may still write
    NoFencing,
}

impl Plant {
    /// Edits the functions of this run's schema.
    pub(crate) async fn sow(self, client: &Client) -> Result<()> {
        let edits: &[_] = match self {
            Self::PlainCursor => &[("uncut", "HAVING count(*) > 0", "HAVING false")],
            Self::EarlyAck => &[],
            Self::NoFencing => {
                &[("advance", "IF NOT FOUND", "IF false"), ("checkpoint", "IF was <>", "IF -1 =")]
            }
        };
        for (function, old, new) in edits {
            let source = "SELECT pg_get_functiondef($1::text::regproc)";
            let source: String = client.query_one(source, &[function]).await?.get(0);
            ensure!(source.contains(old), "`{function}` no longer holds `{old}`");
            client.batch_execute(&source.replace(old, new)).await?;
        }
        Ok(())
    }
}

/// Says that a claim is committed, and commits it a moment later.
pub(crate) struct LateCommits(pub(crate) RedisClaimer);

#[async_trait]
impl Claimer for LateCommits {
    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        let (claims, ticket) = (self.0.clone(), ticket.clone());
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(500)).await;
            claims.commit(&ticket, remember).await
        });
        Ok(true)
    }

    async fn claim(&self, ticket: &Ticket, lease: Duration, most: u32) -> Result<Claim, Error> {
        self.0.claim(ticket, lease, most).await
    }

    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        self.0.renew(ticket, lease).await
    }

    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        self.0.release(ticket).await
    }

    async fn note(&self, key: &str) -> Result<Option<String>, Error> {
        self.0.note(key).await
    }

    async fn set_note(
        &self,
        key: &str,
        note: Option<&str>,
        keep: Option<Duration>,
    ) -> Result<(), Error> {
        self.0.set_note(key, note, keep).await
    }

    fn is_durable(&self) -> bool {
        true
    }
}
