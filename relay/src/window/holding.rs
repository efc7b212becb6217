//! The ways in which an entry leaves the window for the held table.

use std::time::Duration;

use sendoff_outbox::{Record, RelayOutcome, internal::printable};

use super::{
    Strand, Window,
    strands::{Origin, Slot},
};
use crate::{Failure, Hold};

/// What a consumer made of an entry.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Answer {
    /// It is done with it.
    Done,
    /// It wants it again at once.
    Again,
    /// It wants it again after `retry_in`, or has given up.
    Failed { attempts: u32, retry_in: Option<Duration>, reason: &'static str, error: String },
}

#[derive(Clone, Copy)]
pub(super) enum Setback {
    /// Its topic waits, which costs no attempt.
    Postponed(Duration),
    Attempt,
    /// No attempt can succeed.
    Fatal,
    /// A consumer has counted the attempts, and has logged the failure.
    Decided {
        attempts: u32,
        retry_in: Option<Duration>,
        reason: &'static str,
    },
}

impl Window {
    pub(crate) fn is_held(&self, strand: &Strand) -> bool {
        self.strands.first(strand).is_some_and(|slot| matches!(slot.origin, Origin::Held { .. }))
    }

    /// Takes a consumer's answer for one entry.
    pub(crate) fn answer(&mut self, strand: Strand, answer: Answer) {
        match answer {
            Answer::Done => self.succeed(&strand, RelayOutcome::Published),
            Answer::Again => self.strands.put_back(strand),
            Answer::Failed { attempts, retry_in, reason, error } => {
                self.fail(&strand, &error, Setback::Decided { attempts, retry_in, reason });
            }
        }
    }

    /// Holds the strand that is being published, with its first entry set back.
    pub(super) fn fail(&mut self, strand: &Strand, error: &str, setback: Setback) {
        let behind = self.strands.take_waiting(strand);
        let Some(slot) = self.strands.finish(strand) else { return };
        let spent = slot.origin.attempts();
        let (attempts, retry_in, reason) = match setback {
            Setback::Postponed(wait) => (spent, Some(wait), None),
            Setback::Attempt if spent + 1 < self.policy.max_attempts => {
                (spent + 1, Some(self.policy.backoff.delay(spent + 1)), None)
            }
            Setback::Attempt | Setback::Fatal => (spent + 1, None, None),
            Setback::Decided { attempts, retry_in, reason } => (attempts, retry_in, Some(reason)),
        };
        let (id, position, error) = (slot.record.id(), slot.record.position, printable(error));
        if reason.is_none() && retry_in.is_none() {
            tracing::error!(id = printable(id), attempts, error, "the entry is dead");
            self.tally.count(RelayOutcome::Dead);
        } else if reason.is_none() && attempts > spent {
            tracing::warn!(id, attempts, error, "the entry will be tried again");
            self.tally.count(RelayOutcome::Retried);
        }
        std::iter::once(slot).chain(behind).for_each(|slot| self.leave_to_store(&slot));
        self.checked_out.insert(position);
        let waits = self.policy.key_waits;
        let leaves_line = !if retry_in.is_some() { waits.for_retry } else { waits.for_dead };
        let failure = Failure { position, attempts, retry_in, error, reason, leaves_line };
        self.unsaved.failures.push(failure);
    }

    /// Moves keys that take up much of the window to the held table, so that others can be read.
    pub(crate) fn hold_crowding_keys(&mut self) {
        self.hold_strands_over((self.strands.loads.fresh.entries / 64).max(8));
    }

    /// Does so with all keys, if it is a few slow entries that keep the position from moving.
    pub(crate) fn hold_stragglers(&mut self) {
        let span = self.widest_span();
        if self.lane.span() >= span && self.strands.loads.fresh.entries < span / 8 {
            self.hold_strands_over(0);
        }
    }

    /// Does so with all keys, if the position alone would bring settled entries back.
    pub(crate) fn hold_unsettled(&mut self) {
        if self.lane.span() > self.strands.loads.fresh.entries {
            self.hold_strands_over(0);
        }
    }

    fn hold_strands_over(&mut self, length: usize) {
        for strand in self.strands.longer_than(length) {
            for busy in self.strands.hold_busy(&strand) {
                self.leave_to_store(&busy);
                self.checked_out.insert(busy.record.position);
            }
            self.strands.take_waiting(&strand).iter().for_each(|slot| self.leave_to_store(slot));
        }
    }

    fn leave_to_store(&mut self, slot: &Slot) {
        if matches!(slot.origin, Origin::Held { .. }) {
            self.checked_out.remove(&slot.record.position);
        } else {
            self.hold(&slot.record);
            self.settle(slot);
        }
    }

    pub(super) fn hold(&mut self, record: &Record) {
        let key = record.key().map(str::to_owned);
        if let Some(key) = record.key().filter(|key| !self.held_keys.contains(*key)) {
            self.held_keys.insert(key.into());
        }
        self.unsaved.holds.push(Hold {
            position: record.position,
            id: record.id().to_owned(),
            key,
        });
    }
}
