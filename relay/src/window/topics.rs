use std::{collections::BTreeMap, time::Duration};

use sendoff_outbox::{Backoff, Position};
use tokio::time::Instant;

use super::lane::Lane;
use crate::{Progress, WaitingTopic};

const PROBES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

#[derive(Clone, Copy, Debug)]
enum Gate {
    /// One entry may try at `next_probe`. Each try is copied into the topic's healthy queues.
    Closed { next_probe: Instant, probes: u32 },
    /// Catching up, in steps that grow with each confirm, so a nearly full queue is not flooded.
    Opening { step: usize },
    /// Caught up, and gone once its entries have settled.
    Open,
}

impl Gate {
    fn closed_after(probes: u32) -> Self {
        Self::Closed { next_probe: Instant::now() + PROBES.delay(probes), probes }
    }
}

#[derive(Debug)]
struct Waiting {
    lane: Lane,
    gate: Gate,
    reason: String,
    saved_position: Option<Position>,
    last_read: Instant,
}

/// A read that a waiting topic needs.
#[derive(Clone, Debug)]
pub(crate) struct TopicRead {
    pub(crate) topic: String,
    pub(crate) after: Position,
    pub(crate) until: Position,
    pub(crate) entries: usize,
}

/// The topics that the broker does not take, each with a position of its own.
#[derive(Debug)]
pub(super) struct Topics {
    waiting: BTreeMap<String, Waiting>,
    batch_size: usize,
}

impl Topics {
    pub(super) fn new(stored: Vec<WaitingTopic>, batch_size: usize) -> Self {
        let now = Instant::now();
        let waiting = stored.into_iter().map(|WaitingTopic { topic, position, reason }| {
            let (lane, gate) = (Lane::at(position), Gate::Closed { next_probe: now, probes: 0 });
            (topic, Waiting { lane, gate, reason, saved_position: Some(position), last_read: now })
        });
        Self { waiting: waiting.collect(), batch_size }
    }

    /// Whether the relay's own pass must leave this topic's entries to the topic's pass.
    pub(super) fn is_behind(&self, topic: &str) -> bool {
        self.waiting.get(topic).is_some_and(|waiting| !matches!(waiting.gate, Gate::Open))
    }

    pub(super) fn is_closed(&self, topic: &str) -> bool {
        self.waiting.get(topic).is_some_and(|waiting| matches!(waiting.gate, Gate::Closed { .. }))
    }

    pub(super) fn lane(&mut self, topic: &str) -> Option<&mut Lane> {
        self.waiting.get_mut(topic).map(|waiting| &mut waiting.lane)
    }

    /// Closes the topic, whose entries after `read` the relay has not seen yet.
    pub(super) fn refused(&mut self, topic: &str, reason: String, read: Position) {
        let waiting = self.waiting.entry(topic.to_owned()).or_insert_with(|| {
            tracing::warn!(topic, reason, "the topic waits");
            let (lane, last_read) = (Lane::at(read), Instant::now());
            Waiting {
                lane,
                gate: Gate::Open,
                reason: String::new(),
                saved_position: None,
                last_read,
            }
        });
        waiting.reason = reason;
        if matches!(waiting.gate, Gate::Open) {
            waiting.lane.read = read;
        }
        if !matches!(waiting.gate, Gate::Closed { .. }) {
            waiting.gate = Gate::closed_after(1);
        }
    }

    pub(super) fn confirmed(&mut self, topic: &str) {
        if let Some(waiting) = self.waiting.get_mut(topic) {
            waiting.gate = match waiting.gate {
                Gate::Closed { .. } => Gate::Opening { step: self.batch_size.min(2) },
                Gate::Opening { step } => Gate::Opening { step: self.batch_size.min(step + 1) },
                Gate::Open => Gate::Open,
            };
        }
    }

    /// Lets one entry of the topic try, or says how long it must wait and why.
    pub(super) fn pass(&mut self, topic: &str) -> Result<(), (Duration, String)> {
        let Some(waiting) = self.waiting.get_mut(topic) else { return Ok(()) };
        if let Gate::Closed { next_probe, probes } = waiting.gate {
            let wait = next_probe.duration_since(Instant::now());
            if !wait.is_zero() {
                return Err((wait, waiting.reason.clone()));
            }
            waiting.gate = Gate::closed_after(probes.saturating_add(1));
        }
        Ok(())
    }

    /// The read of the topic that has gone longest without one. `read` is the relay's own.
    pub(super) fn next_read(&mut self, read: Position) -> Option<TopicRead> {
        for waiting in self.waiting.values_mut() {
            // A topic from an earlier session may have nothing left to probe with.
            let may_open =
                matches!(waiting.gate, Gate::Opening { .. } | Gate::Closed { probes: 0, .. });
            if may_open && waiting.lane.read >= read {
                waiting.gate = Gate::Open;
            }
        }
        let (topic, entries, waiting) = self
            .waiting
            .iter_mut()
            .filter(|(_, waiting)| waiting.lane.read < read)
            .filter_map(|(topic, waiting)| Some((topic, waiting.step(self.batch_size)?, waiting)))
            .min_by_key(|(_, _, waiting)| waiting.last_read)?;
        waiting.last_read = Instant::now();
        Some(TopicRead { topic: topic.clone(), after: waiting.lane.read, until: read, entries })
    }

    /// Whether a read is still wanted: a refusal may have moved the topic back meanwhile.
    pub(super) fn wants(&self, read: &TopicRead) -> bool {
        self.waiting.get(&read.topic).is_some_and(|waiting| {
            waiting.lane.read == read.after && waiting.step(self.batch_size) >= Some(read.entries)
        })
    }

    pub(super) fn next_probe(&self) -> Option<Instant> {
        let now = Instant::now();
        let probes = self.waiting.values().filter_map(|waiting| match waiting.gate {
            Gate::Closed { next_probe, .. } if next_probe > now => Some(next_probe),
            _ => None,
        });
        probes.min()
    }

    pub(super) fn has_unsaved(&self, relay: Position) -> bool {
        self.waiting.values().any(|waiting| waiting.has_recovered() || waiting.has_moved(relay))
    }

    pub(super) fn write_changes(&mut self, progress: &mut Progress) {
        let relay = progress.position;
        for (topic, _) in self.waiting.extract_if(.., |_, waiting| waiting.has_recovered()) {
            tracing::info!(topic, "the topic has caught up");
            progress.recovered_topics.push(topic);
        }
        for (topic, waiting) in
            self.waiting.iter_mut().filter(|(_, waiting)| waiting.has_moved(relay))
        {
            let (position, reason) = (waiting.position(relay), waiting.reason.clone());
            waiting.saved_position = Some(position);
            progress.waiting_topics.push(WaitingTopic { topic: topic.clone(), position, reason });
        }
    }

    /// Which topics wait, for a health check.
    pub(super) fn summary(&self) -> Option<String> {
        const SHOWN: usize = 5;
        let topics = &self.waiting;
        let mut lines: Vec<_> = (topics.iter().take(SHOWN))
            .map(|(topic, waiting)| format!("`{topic}` waits: {}", waiting.reason))
            .collect();
        if topics.len() > SHOWN {
            lines.push(format!("and {} more", topics.len() - SHOWN));
        }
        (!lines.is_empty()).then(|| lines.join("; "))
    }
}

impl Waiting {
    /// How many entries the topic may read now.
    fn step(&self, batch_size: usize) -> Option<usize> {
        let idle = self.lane.span() == 0;
        match self.gate {
            Gate::Closed { next_probe, .. } => (idle && next_probe <= Instant::now()).then_some(1),
            // A lane that has moved back must empty before it reads, or its positions would repeat.
            Gate::Opening { step } if step < batch_size || self.lane.has_moved_back() => {
                idle.then_some(step)
            }
            Gate::Opening { step } => (self.lane.span() < 2 * batch_size).then_some(step),
            Gate::Open => None,
        }
    }

    fn has_recovered(&self) -> bool {
        matches!(self.gate, Gate::Open) && self.lane.span() == 0
    }

    /// Never past the relay's own position. An entry of the topic may still be unconfirmed there,
    /// and after a restart the relay's own pass would leave it to this one.
    fn position(&self, relay: Position) -> Position {
        self.lane.position().min(relay)
    }

    fn has_moved(&self, relay: Position) -> bool {
        self.saved_position != Some(self.position(relay))
    }
}
