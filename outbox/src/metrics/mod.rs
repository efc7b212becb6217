//! The one hook through which every measurement goes.

#[cfg(feature = "opentelemetry")]
mod otel;

use std::{fmt, sync::Arc, time::Duration};

type Hook = dyn Fn(&str, Measurement<'_>) + Send + Sync;

/// Where measurements go, and the owner that labels them.
///
/// With the `opentelemetry` feature the default uses the global meter provider, which must be set
/// first. Without it the default measures nothing.
#[derive(Clone)]
pub struct Metrics {
    hook: Arc<Hook>,
    owner: Option<Arc<str>>,
}

impl Metrics {
    /// Calls `hook` with the owner and each measurement. It runs on hot paths and must not block.
    pub fn new(hook: impl Fn(&str, Measurement<'_>) + Send + Sync + 'static) -> Self {
        Self { hook: Arc::new(hook), owner: None }
    }

    /// Records to instruments of `meter`.
    #[cfg(feature = "opentelemetry")]
    pub fn opentelemetry(meter: &opentelemetry::metrics::Meter) -> Self {
        let instruments = otel::Instruments::new(meter);
        Self::new(move |owner, measurement| instruments.record(owner, measurement))
    }

    /// Sets the `owner` label. The default is the relay's name or the consumer's group.
    #[must_use]
    pub fn owner(mut self, owner: &str) -> Self {
        self.owner = Some(owner.into());
        self
    }

    #[doc(hidden)]
    pub fn or_owner(mut self, owner: &str) -> Self {
        self.owner.get_or_insert_with(|| owner.into());
        self
    }

    /// Reports a measurement.
    pub fn record(&self, measurement: Measurement<'_>) {
        (self.hook)(self.owner.as_deref().unwrap_or("default"), measurement);
    }
}

impl Default for Metrics {
    fn default() -> Self {
        #[cfg(feature = "opentelemetry")]
        return Self::opentelemetry(&opentelemetry::global::meter("sendoff"));
        #[cfg(not(feature = "opentelemetry"))]
        Self::new(|_, _| {})
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").field("owner", &self.owner).finish_non_exhaustive()
    }
}

/// Something that sendoff measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Measurement<'a> {
    /// The relay dealt with `count` entries.
    Relayed { outcome: RelayOutcome, count: u64 },
    /// A phase of relaying one batch took this long.
    PollDuration { phase: PollPhase, duration: Duration },
    /// A poll of the journal found this many entries, possibly none.
    BatchSize { entries: u64 },
    /// The relay took over this many entries that a lapsed lease had claimed.
    Reclaimed { count: u64 },
    /// Retention removed this many published entries.
    Cleaned { count: u64 },
    /// This many entries are pending.
    PendingDepth { count: u64 },
    /// What stands in a relay's way. A replica that gives the lease up reports nothing in its way.
    Obstacles { dead: u64, waiting_topics: u64, oldest_pending: Duration },
    /// This replica of a relay has taken the lease, or is without it.
    Leading { is_leading: bool },
    /// The relay sent `count` entries of a topic in a call that took this long, and failed with `error`.
    Sent { topic: &'a str, count: u64, duration: Duration, error: Option<&'static str> },
    /// A consumer settled a message.
    Consumed { topic: &'a str },
    /// One call of a consumer's handler ended.
    Processed { topic: &'a str, duration: Duration, failed: bool },
    /// A direct emitter dropped an entry by failing open.
    EmitDropped { topic: &'a str },
    /// A consumer gave up on a message.
    ConsumerRejected { topic: &'a str, reason: &'static str },
    /// A projection is this many positions, and this long, behind the journal.
    ProjectionBehind { projection: &'a str, pending: u64, lag: Duration },
    /// A projection's rebuild applied this many events.
    ProjectionReplayed { projection: &'a str, events: u64 },
    /// A projection's rebuild ended.
    ProjectionRebuilt { projection: &'a str, success: bool, duration: Duration },
    /// RabbitMQ did not confirm a message.
    RabbitMqPublishFailed { reason: &'static str },
}

/// What became of an entry in the relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RelayOutcome {
    /// Confirmed by the broker.
    Published,
    /// Failed, and held for another attempt.
    Retried,
    /// Failed its last attempt.
    Dead,
    /// Dropped because its topic is unroutable and droppable.
    Dropped,
    /// Confirmed, but not recorded as such, so it will be sent again.
    Skipped,
    /// Failed, but not recorded as such, so it spends no attempt.
    Lost,
}

/// A phase of relaying one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollPhase {
    /// Cutting and reading.
    Claim,
    /// Publishing, until the confirms.
    Publish,
    /// Saving progress.
    WriteBack,
    /// From the start of the read until progress past the batch is saved.
    Total,
}
