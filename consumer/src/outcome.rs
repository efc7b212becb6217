use std::{fmt, sync::Arc, time::Duration};

use sendoff_outbox::{Entry, internal::printable};

use crate::{receipt::Receipt, settlement::Observers};

/// What to tell the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// Handled, now or before.
    Ack,
    /// Not handled this time; deliver it again.
    Requeue,
    /// Deliver it again after this long, as the attempt after the cause's.
    Delay(Duration),
    /// Given up; dead-letter it.
    Reject,
}

/// Why a delivery was not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Rejected: the handler's error was permanent, or the payload did not fit its type.
    HandlerReject,
    /// Rejected: every attempt failed.
    RetryExhausted,
    /// Rejected: the message is not an entry.
    Undecodable,
    /// Rejected: processes keep dying while they handle it.
    Crashed,
    /// This replica has no handler for the type or version. Delayed, and in the end rejected.
    Unhandled,
    /// Delayed: the handler failed, and has attempts left.
    Failed,
    /// Delayed at no attempt: the handler fails on every message.
    BreakerOpen,
    /// Requeued: the claim stayed busy or out of reach.
    Unclaimed,
    /// Requeued: the claim was lost while the handler ran.
    LeaseLost,
    /// Requeued: the consumer is stopping.
    Shutdown,
}

/// Why a delivery was requeued, delayed or rejected. A dead letter carries it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cause {
    /// The kind of failure.
    pub reason: Reason,
    /// The last error, as one line of at most 1,000 bytes.
    pub error: String,
    /// How often the handler was started.
    pub attempts: u32,
}

impl Cause {
    /// A cause whose error is cut to one bounded line.
    pub fn new(reason: Reason, error: &str, attempts: u32) -> Self {
        Self { reason, error: printable(error), attempts }
    }

    pub(crate) fn stopping(attempts: u32) -> Self {
        Self::new(Reason::Shutdown, "the consumer is stopping, or has lost its broker", attempts)
    }
}

/// The verdict on a delivery. [`settle`](Self::settle) carries it out; dropping it releases the claim.
#[must_use = "the broker hears nothing until `settle` is called"]
pub struct DeliveryOutcome {
    pub(crate) disposition: Disposition,
    pub(crate) cause: Option<Cause>,
    pub(crate) subject: Subject,
    pub(crate) receipt: Option<Receipt>,
    pub(crate) observers: Option<Arc<Observers>>,
}

pub(crate) enum Subject {
    Entry(Entry),
    Undecodable { topic: String },
}

impl DeliveryOutcome {
    pub(crate) fn ack(entry: Entry) -> Self {
        Self::new(Disposition::Ack, None, Subject::Entry(entry))
    }

    pub(crate) fn requeue(entry: Entry, cause: Cause) -> Self {
        Self::new(Disposition::Requeue, Some(cause), Subject::Entry(entry))
    }

    pub(crate) fn delay(entry: Entry, wait: Duration, cause: Cause) -> Self {
        Self::new(Disposition::Delay(wait), Some(cause), Subject::Entry(entry))
    }

    pub(crate) fn reject(entry: Entry, cause: Cause) -> Self {
        Self::new(Disposition::Reject, Some(cause), Subject::Entry(entry))
    }

    pub(crate) fn new(disposition: Disposition, cause: Option<Cause>, subject: Subject) -> Self {
        Self { disposition, cause, subject, receipt: None, observers: None }
    }

    /// The cause, if there is one, with the entry that it is about.
    pub(crate) fn failure(&self) -> Option<(Option<Entry>, Cause)> {
        let entry =
            || if let Subject::Entry(entry) = &self.subject { Some(entry.clone()) } else { None };
        self.cause.clone().map(|cause| (entry(), cause))
    }

    /// What the broker is to be told, unless the claim cannot be committed.
    pub fn disposition(&self) -> Disposition {
        self.disposition
    }

    /// Why it is not [`Disposition::Ack`].
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }
}

impl Reason {
    /// The name that dead letters and metrics use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::HandlerReject => "handler_reject",
            Self::RetryExhausted => "retry_exhausted",
            Self::Undecodable => "undecodable",
            Self::Crashed => "crashed",
            Self::Unhandled => "unhandled",
            Self::Failed => "failed",
            Self::BreakerOpen => "breaker_open",
            Self::Unclaimed => "unclaimed",
            Self::LeaseLost => "lease_lost",
            Self::Shutdown => "shutdown",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Display for Disposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ack => "ack",
            Self::Requeue => "requeue",
            Self::Delay(_) => "delay",
            Self::Reject => "reject",
        })
    }
}

impl fmt::Debug for DeliveryOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeliveryOutcome")
            .field("disposition", &self.disposition)
            .field("cause", &self.cause)
            .finish_non_exhaustive()
    }
}
