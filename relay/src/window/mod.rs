//! The relay's state machine. It decides what to read, publish and save, and does no I/O.
//!
//! One rule keeps a key in order: its entries in memory are either all fresh from the journal or
//! all held, and once one of them is held, later ones join the held table behind it.

mod holding;
mod lane;
mod sending;
mod strands;
mod topics;

use std::{
    collections::{BTreeMap, HashSet},
    mem,
    sync::Arc,
};

use sendoff_outbox::{Batch, Entry, Position, ReadLimit, Record, RelayOutcome};
use tokio::time::Instant;

pub use holding::Answer;
pub(crate) use sending::Parcel;
pub(crate) use strands::Strand;
pub(crate) use topics::TopicRead;

use self::{
    lane::Lane,
    strands::{Origin, Slot, Strands},
    topics::Topics,
};
use crate::{Held, Outcome, Progress, Resumed, builder::Policy, tally::Tally};

const MIN_SPAN: usize = 8192;
const FRESH_BYTES: usize = 32 << 20;
const HELD_BYTES: usize = 16 << 20;
/// Past this, reading pauses until entries are retried or discarded, so memory stays bounded.
const MAX_HELD_KEYS: usize = 250_000;

pub(crate) struct Window {
    policy: Arc<Policy>,
    lane: Lane,
    topics: Topics,
    strands: Strands,
    held_keys: HashSet<Box<str>>,
    /// Held entries that are in memory or have unsaved changes, so the store's row is stale.
    checked_out: HashSet<Position>,
    handled_ahead: HashSet<Position>,
    /// `position` and `claimed` are those of the last save; the lists are yet to be saved.
    unsaved: Progress,
    /// For each packed topic, the most that a pack may weigh.
    pack_limits: BTreeMap<String, usize>,
    tally: Tally,
}

impl Window {
    pub(crate) fn new(
        policy: Arc<Policy>,
        position: Position,
        resumed: Resumed,
        tally: Tally,
    ) -> Self {
        Self {
            lane: Lane::at(position),
            topics: Topics::new(resumed.waiting_topics, policy.batch_size),
            strands: Strands::default(),
            held_keys: resumed.held_keys.into_iter().map(Box::from).collect(),
            checked_out: HashSet::new(),
            handled_ahead: resumed.handled_ahead.into_iter().collect(),
            unsaved: Progress { position, claimed: position, ..Progress::default() },
            pack_limits: policy.packed.iter().map(|it| (it.clone(), sending::PACK_BYTES)).collect(),
            tally,
            policy,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.strands.is_empty()
    }

    pub(crate) fn has_room(&self) -> bool {
        let span = self.widest_span();
        self.lane.span() < span
            && self.unsaved.holds.len() + self.unsaved.outcomes.len() < span
            && self.strands.loads.fresh.bytes < FRESH_BYTES
            && !self.holds_too_many_keys()
    }

    fn widest_span(&self) -> usize {
        MIN_SPAN.max(4 * self.policy.batch_size)
    }

    pub(crate) fn holds_too_many_keys(&self) -> bool {
        self.held_keys.len() >= MAX_HELD_KEYS
    }

    /// Takes the next stretch of the journal.
    pub(crate) fn admit(&mut self, batch: Batch) {
        for record in batch.records {
            let handled =
                !self.handled_ahead.is_empty() && self.handled_ahead.remove(&record.position);
            if !handled && !self.topics.is_behind(record.topic()) {
                self.enqueue(record, Origin::Journal);
            }
        }
        self.lane.read = batch.through;
    }

    pub(crate) fn next_topic_read(&mut self) -> Option<TopicRead> {
        let has_room =
            self.strands.loads.fresh.bytes < 2 * FRESH_BYTES && !self.holds_too_many_keys();
        has_room.then(|| self.topics.next_read(self.lane.read))?
    }

    /// Takes the next stretch of a waiting topic.
    pub(crate) fn admit_topic(&mut self, read: &TopicRead, batch: Batch) {
        // An entry that only joins its key's line must not use up the topic's probe.
        let is_sent =
            |record: &Record| record.key().is_none_or(|key| !self.held_keys.contains(key));
        if !self.topics.wants(read)
            || batch.records.iter().any(is_sent) && self.topics.pass(&read.topic).is_err()
        {
            return;
        }
        for record in batch.records {
            self.enqueue(record, Origin::Topic);
        }
        if let Some(lane) = self.topics.lane(&read.topic) {
            lane.read = batch.through;
        }
    }

    /// How many held entries there is room for.
    pub(crate) fn room_for_held(&self) -> Option<ReadLimit> {
        let (load, entries) = (self.strands.loads.held, self.policy.batch_size);
        (load.entries < entries && load.bytes < HELD_BYTES)
            .then_some(ReadLimit { entries, bytes: HELD_BYTES / 2 })
    }

    pub(crate) fn checked_out(&self) -> Vec<Position> {
        self.checked_out.iter().copied().collect()
    }

    pub(crate) fn admit_held(&mut self, entries: Vec<Held>) {
        for Held { record, attempts, is_in_line } in entries {
            if self.checked_out.insert(record.position) {
                self.strands.push(Slot { record, origin: Origin::Held { attempts, is_in_line } });
            }
        }
    }

    fn enqueue(&mut self, record: Record, origin: Origin) {
        let is_ingested = record.entry.as_ref().is_ok_and(Entry::is_ingested);
        if !self.policy.is_group && is_ingested || self.policy.journal_only.contains(record.topic())
        {
            self.topics.confirmed(record.topic());
            self.unsaved.outcomes.push((record.position, Outcome::JournalOnly));
        } else if record.key().is_some_and(|key| self.held_keys.contains(key)) {
            self.hold(&record);
        } else {
            if let Some(lane) = self.lane_of(origin, &record) {
                lane.open(record.position);
            }
            self.strands.push(Slot { record, origin });
        }
    }

    fn succeed(&mut self, strand: &Strand, outcome: RelayOutcome) {
        let Some(slot) = self.strands.finish(strand) else { return };
        self.tally.count(outcome);
        if outcome == RelayOutcome::Dropped {
            self.unsaved.outcomes.push((slot.record.position, Outcome::Dropped));
        }
        // One from the relay's own pass left before its topic began to wait, and proves nothing.
        if !matches!(slot.origin, Origin::Journal) {
            self.topics.confirmed(slot.record.topic());
        }
        match slot.origin {
            Origin::Held { .. } => self.unsaved.releases.push(slot.record.position),
            Origin::Journal | Origin::Topic => self.settle(&slot),
        }
    }

    /// Hands the topics' fresh entries over to the topics' own positions. Held ones stay in their
    /// strands, and meet the closed gate when their turn comes.
    fn make_wait(&mut self, topics: BTreeMap<&str, String>) {
        let taken = self.strands.take_where(|slot| {
            !matches!(slot.origin, Origin::Held { .. }) && topics.contains_key(slot.record.topic())
        });
        for (topic, reason) in topics {
            self.topics.refused(topic, reason, self.lane.read);
        }
        for slot in taken {
            if let Some(lane) = self.topics.lane(slot.record.topic()) {
                lane.move_back_to(slot.record.position);
            }
            self.settle(&slot);
        }
    }

    fn settle(&mut self, slot: &Slot) {
        if let Some(lane) = self.lane_of(slot.origin, &slot.record) {
            lane.settle(slot.record.position);
        }
    }

    fn lane_of(&mut self, origin: Origin, record: &Record) -> Option<&mut Lane> {
        match origin {
            Origin::Journal => Some(&mut self.lane),
            Origin::Topic => self.topics.lane(record.topic()),
            Origin::Held { .. } => None,
        }
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        let Progress { position, claimed, holds, failures, releases, outcomes, .. } = &self.unsaved;
        (*position, *claimed) != (self.lane.position(), self.lane.read)
            || holds.len() + failures.len() + releases.len() + outcomes.len() > 0
            || self.topics.has_unsaved(self.lane.position())
    }

    /// Everything that changed since the last save began, and what to count once it is saved.
    pub(crate) fn begin_save(&mut self) -> (Progress, Tally) {
        let (position, claimed) = (self.lane.position(), self.lane.read);
        let changes =
            mem::replace(&mut self.unsaved, Progress { position, claimed, ..Progress::default() });
        let mut progress = Progress { position, claimed, ..changes };
        self.topics.write_changes(&mut progress);
        (progress, self.tally.take())
    }

    pub(crate) fn finish_save(&mut self, saved: &Progress, emptied_keys: &[String]) {
        let failed = saved.failures.iter().map(|failure| &failure.position);
        for position in failed.chain(&saved.releases) {
            self.checked_out.remove(position);
        }
        if !emptied_keys.is_empty() {
            let held_since: HashSet<_> =
                self.unsaved.holds.iter().filter_map(|hold| hold.key.as_ref()).collect();
            for key in emptied_keys.iter().filter(|key| !held_since.contains(key)) {
                self.held_keys.remove(key.as_str());
            }
        }
    }

    pub(crate) fn next_probe(&self) -> Option<Instant> {
        self.topics.next_probe()
    }

    /// What keeps entries from flowing, for a health check.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if self.holds_too_many_keys() {
            return Some(format!("{MAX_HELD_KEYS} keys are held; retry or discard dead entries"));
        }
        self.topics.summary()
    }
}
