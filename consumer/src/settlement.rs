use sendoff_outbox::{Entry, Measurement, Metrics};

use crate::{Cause, DeliveryOutcome, Disposition, Reason, outcome::Subject};

/// How settling a delivery went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettlementResult {
    /// The broker was told.
    Success,
    /// The broker was told to reject, after the last retry.
    RetryExhausted,
    /// The handler succeeded but its claim could not be committed, so the message was requeued.
    CommitFailed,
    /// The claim is committed but the broker was not told. A redelivery will be acknowledged.
    AckFailed,
    /// The broker was not told to requeue, delay or reject, so it will deliver again.
    NackFailed,
}

/// What an observer learns after a delivery is settled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settled<'a> {
    /// The consumer's group.
    pub group: &'a str,
    /// The message's topic.
    pub topic: &'a str,
    /// The entry, unless the message could not be decoded.
    pub entry: Option<&'a Entry>,
    /// What the broker was to be told.
    pub disposition: Disposition,
    /// Why it was not an ack.
    pub cause: Option<&'a Cause>,
    /// How that went.
    pub result: SettlementResult,
}

impl Settled<'_> {
    pub(crate) fn is_dead_letter(&self) -> bool {
        self.disposition == Disposition::Reject && self.result != SettlementResult::NackFailed
    }
}

pub(crate) type Observer = Box<dyn Fn(&Settled<'_>) + Send + Sync>;

pub(crate) struct Observers {
    pub(crate) group: String,
    pub(crate) metrics: Metrics,
    pub(crate) all: Vec<Observer>,
}

impl DeliveryOutcome {
    /// Tells the broker through `answer`, and returns that result.
    ///
    /// The claim is committed before an ack, and a failed commit turns the ack into a requeue.
    /// After any other answer, the claim is released.
    pub async fn settle<E, F>(mut self, answer: impl FnOnce(Disposition) -> F) -> Result<(), E>
    where
        F: Future<Output = Result<(), E>>,
    {
        let mut committed = true;
        if let (Disposition::Ack, Some(receipt)) = (self.disposition, &mut self.receipt)
            && let Err(problem) = receipt.commit().await
        {
            committed = false;
            self.disposition = Disposition::Requeue;
            self.cause = Some(Cause::new(Reason::LeaseLost, &problem, 0));
        }
        let answered = answer(self.disposition).await;
        if let Some(receipt) = &mut self.receipt {
            receipt.release().await;
        }

        let exhausted = self.cause().is_some_and(|cause| cause.reason == Reason::RetryExhausted);
        self.observe(match (&answered, self.disposition) {
            _ if !committed => SettlementResult::CommitFailed,
            (Err(_), Disposition::Ack) => SettlementResult::AckFailed,
            (Err(_), _) => SettlementResult::NackFailed,
            (Ok(()), _) if exhausted => SettlementResult::RetryExhausted,
            (Ok(()), _) => SettlementResult::Success,
        });
        answered
    }

    fn observe(&self, result: SettlementResult) {
        let Some(Observers { group, metrics, all }) = self.observers.as_deref() else { return };
        let (entry, topic) = match &self.subject {
            Subject::Entry(entry) => (Some(entry), entry.topic()),
            Subject::Undecodable { topic } => (None, topic.as_str()),
        };
        let (disposition, cause) = (self.disposition, self.cause());
        let settled = Settled { group, topic, entry, disposition, cause, result };
        metrics.record(Measurement::Consumed { topic });
        if let Some(Cause { reason, error, attempts }) = cause {
            let (id, reason) = (entry.map(Entry::id), reason.as_str());
            if settled.is_dead_letter() {
                tracing::error!(
                    group,
                    topic,
                    id,
                    reason,
                    attempts,
                    error,
                    "dead-lettered a message"
                );
                metrics.record(Measurement::ConsumerRejected { topic, reason });
            } else {
                tracing::warn!(
                    group,
                    topic,
                    id,
                    reason,
                    error,
                    "the message will be delivered again"
                );
            }
        }
        all.iter().for_each(|observer| observer(&settled));
    }
}
