use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use async_trait::async_trait;

use crate::{Check, Entry};

/// Sends entries to a broker.
#[async_trait]
pub trait Publisher: Send + Sync + 'static {
    /// Sends the entries, in any order, and returns one result for each, in their order.
    ///
    /// `Ok` means that the broker has confirmed the entry. The call must end within a deadline of
    /// its own. The relay makes several calls at once, with at most one entry per key among them.
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>>;

    /// Whether a confirmed entry survives a restart.
    fn is_durable(&self) -> bool;

    /// The state of the connection, without I/O.
    fn health(&self) -> Option<Check> {
        None
    }
}

/// Why an entry was not confirmed. The variant decides what the relay does next.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The broker is down, blocked or silent. The relay tries again and spends no attempt.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing receives the topic. The topic waits.
    #[error("no queue is bound to the topic; start a consumer for it, or declare it journal-only")]
    Unroutable,
    /// The broker turned the entry down, as it does when a queue is full. The topic waits.
    #[error("the broker refused the message: {0}")]
    Refused(String),
    /// The entry itself is at fault, for instance by its size. It spends an attempt.
    #[error("{0}")]
    Invalid(String),
}

/// Confirms every entry and sends none, with a warning. For demos and tests.
#[derive(Clone, Debug, Default)]
pub struct DiscardPublisher {
    discarded: Arc<AtomicU64>,
}

impl DiscardPublisher {
    /// A publisher that has discarded nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many entries it and its clones have discarded.
    pub fn discarded(&self) -> u64 {
        self.discarded.load(Ordering::Relaxed)
    }
}

#[async_trait]
impl Publisher for DiscardPublisher {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        tracing::warn!(count = entries.len(), "discarding entries instead of publishing them");
        self.discarded.fetch_add(entries.len() as u64, Ordering::Relaxed);
        vec![Ok(()); entries.len()]
    }

    fn is_durable(&self) -> bool {
        false
    }
}
