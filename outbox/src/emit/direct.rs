use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::Instant;

use crate::{
    AnyTransaction, Check, Condition, Emitter, Entry, Error, Measurement, Metrics, PublishError,
    Publisher, settings::ensure, sync::lock,
};

/// The drop rate covers the current period and the one before, so any number of probes may read it.
const RATE_PERIOD: Duration = Duration::from_secs(30);

/// What a [`DirectEmitter`] does with an entry that it cannot publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailurePolicy {
    /// Return the error.
    #[default]
    FailClosed,
    /// Log and count the loss, and return `Ok`.
    FailOpen,
}

/// Publishes at once, with no journal: a rollback cannot undo it, and nothing retries it.
///
/// It is never durable, so an outbox takes it only in `DurabilityMode::Demo`.
#[derive(Clone)]
pub struct DirectEmitter {
    publisher: Arc<dyn Publisher>,
    policy: FailurePolicy,
    drop_rate_threshold: Option<f64>,
    metrics: Metrics,
    tally: Arc<Mutex<Tally>>,
}

impl DirectEmitter {
    /// Publishes through `publisher`, failing closed.
    pub fn new(publisher: &(impl Publisher + Clone)) -> Self {
        Self {
            publisher: Arc::new(publisher.clone()),
            policy: FailurePolicy::default(),
            drop_rate_threshold: Some(0.05),
            metrics: Metrics::default(),
            tally: Arc::new(Mutex::new(Tally::new())),
        }
    }

    /// Sets the policy for entries that have none of their own.
    #[must_use]
    pub fn failure_policy(mut self, policy: FailurePolicy) -> Self {
        self.policy = policy;
        self
    }

    /// The share of recent entries that may be dropped before health is degraded. Default: 0.05.
    /// `None` turns the check off.
    #[must_use]
    pub fn drop_rate_threshold(mut self, share: Option<f64>) -> Self {
        self.drop_rate_threshold = share;
        self
    }

    /// Sets where measurements go.
    #[must_use]
    pub fn metrics(mut self, metrics: Metrics) -> Self {
        self.metrics = metrics;
        self
    }

    /// How many entries it and its clones have dropped by failing open.
    pub fn dropped(&self) -> u64 {
        lock(&self.tally).dropped
    }

    /// Publishes one entry, for callers that have no transaction.
    pub async fn publish(&self, entry: &Entry) -> Result<(), Error> {
        ensure(entry.deliver_at().is_none(), "a direct emitter cannot keep a scheduled entry")?;
        let result = self.publisher.publish(std::slice::from_ref(entry)).await.pop();
        let unanswered = || Err(PublishError::Unavailable("the publisher gave no result".into()));
        let result = result.unwrap_or_else(unanswered);
        let fails_open = entry.failure_policy().unwrap_or(self.policy) == FailurePolicy::FailOpen;
        lock(&self.tally).count(fails_open && result.is_err());
        match result {
            Err(error) if fails_open => {
                let topic = entry.topic();
                tracing::warn!(id = entry.id(), topic, %error, "dropped an entry by failing open");
                self.metrics.record(Measurement::EmitDropped { topic });
                Ok(())
            }
            result => result.map_err(|error| Error::backend("publishing failed", error)),
        }
    }
}

#[async_trait]
impl Emitter for DirectEmitter {
    async fn emit(&self, _: &mut AnyTransaction<'_>, entries: &[Entry]) -> Result<(), Error> {
        // One at a time, because they may share a key.
        for entry in entries {
            self.publish(entry).await?;
        }
        Ok(())
    }

    fn is_durable(&self) -> bool {
        false
    }

    fn health(&self) -> Option<Check> {
        let threshold = self.drop_rate_threshold?;
        let (emitted, dropped) = lock(&self.tally).recent();
        let problem = (dropped as f64 > emitted as f64 * threshold)
            .then(|| format!("{dropped} of the last {emitted} entries were dropped"));
        Some(Check::new("outbox_failopen_rate", Condition::Degraded, problem))
    }
}

struct Tally {
    dropped: u64,
    period_start: Instant,
    /// Entries emitted and dropped, in this period and in the one before.
    periods: [(u64, u64); 2],
}

impl Tally {
    fn new() -> Self {
        Self { dropped: 0, period_start: Instant::now(), periods: Default::default() }
    }

    fn count(&mut self, dropped: bool) {
        self.roll();
        self.dropped += u64::from(dropped);
        self.periods[0].0 += 1;
        self.periods[0].1 += u64::from(dropped);
    }

    fn recent(&mut self) -> (u64, u64) {
        self.roll();
        let [current, previous] = self.periods;
        (current.0 + previous.0, current.1 + previous.1)
    }

    fn roll(&mut self) {
        let age = self.period_start.elapsed();
        if age >= RATE_PERIOD {
            let previous = if age < 2 * RATE_PERIOD { self.periods[0] } else { (0, 0) };
            (self.period_start, self.periods) = (Instant::now(), [(0, 0), previous]);
        }
    }
}
