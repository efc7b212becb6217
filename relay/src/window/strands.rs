use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use sendoff_outbox::{Position, Record};

/// What an entry costs in memory beyond its payload and metadata, roughly.
const ENTRY_OVERHEAD: usize = 512;

/// Names a run of entries that must go out one after another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Strand {
    Key(Arc<str>),
    Keyless(Position),
}

impl Strand {
    fn of(Slot { record, origin }: &Slot) -> Self {
        let key =
            record.key().filter(|_| !matches!(origin, Origin::Held { is_in_line: false, .. }));
        key.map_or(Self::Keyless(record.position), |key| Self::Key(key.into()))
    }
}

/// What keeps an entry from being lost while it is in memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Origin {
    /// The relay's position has not passed it.
    Journal,
    /// Its waiting topic's position has not passed it.
    Topic,
    /// It has a row in the held table, or gets one with the next save.
    Held { attempts: u32, is_in_line: bool },
}

impl Origin {
    pub(super) fn attempts(self) -> u32 {
        match self {
            Self::Held { attempts, .. } => attempts,
            Self::Journal | Self::Topic => 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) record: Record,
    pub(super) origin: Origin,
}

#[derive(Debug, Default)]
struct Queue {
    slots: VecDeque<Slot>,
    /// How many of the first slots are being published. More than one are in one pack.
    busy: usize,
}

impl Queue {
    fn start(&mut self) -> bool {
        let was_idle = self.busy == 0;
        self.busy = self.busy.max(1);
        was_idle
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

/// What the entries in memory weigh, apart by where they came from so neither starves the other.
#[derive(Debug, Default)]
pub(super) struct Loads {
    pub(super) fresh: Load,
    pub(super) held: Load,
}

impl Loads {
    fn of(&mut self, slot: &Slot) -> &mut Load {
        if matches!(slot.origin, Origin::Held { .. }) { &mut self.held } else { &mut self.fresh }
    }

    fn add(&mut self, slot: &Slot) {
        let load = self.of(slot);
        load.entries += 1;
        load.bytes += slot.record.size() + ENTRY_OVERHEAD;
    }

    fn remove(&mut self, slot: &Slot) {
        let load = self.of(slot);
        load.entries -= 1;
        load.bytes -= slot.record.size() + ENTRY_OVERHEAD;
    }
}

/// The entries in memory, queued by key, with at most one message of each key out at a time.
#[derive(Debug, Default)]
pub(super) struct Strands {
    queues: HashMap<Strand, Queue>,
    /// May name strands that have since gone or become busy.
    ready: VecDeque<Strand>,
    pub(super) loads: Loads,
}

impl Strands {
    pub(super) fn push(&mut self, slot: Slot) {
        self.loads.add(&slot);
        let queue = self.queues.entry(Strand::of(&slot)).or_insert_with_key(|strand| {
            self.ready.push_back(strand.clone());
            Queue::default()
        });
        queue.slots.push_back(slot);
    }

    /// Marks the strand that has waited longest as busy, and shows its first slot.
    pub(super) fn start_next(&mut self) -> Option<(Strand, &Slot)> {
        loop {
            let strand = self.ready.pop_front()?;
            if self.queues.get_mut(&strand).is_some_and(|q| q.start()) {
                let slot = self.queues.get(&strand)?.slots.front()?;
                return Some((strand, slot));
            }
        }
    }

    /// Marks the next slots of a busy strand as busy too, for as long as `takes` takes them.
    pub(super) fn start_more(&mut self, strand: &Strand, mut takes: impl FnMut(&Slot) -> bool) {
        if let Some(queue) = self.queues.get_mut(strand) {
            queue.busy +=
                queue.slots.iter().skip(queue.busy).take_while(|slot| takes(slot)).count();
        }
    }

    pub(super) fn first(&self, strand: &Strand) -> Option<&Slot> {
        self.queues.get(strand)?.slots.front()
    }

    /// Removes a busy strand's first slot. After its last busy one, the next may go.
    pub(super) fn finish(&mut self, strand: &Strand) -> Option<Slot> {
        let queue = self.queues.get_mut(strand)?;
        let slot = queue.slots.pop_front()?;
        queue.busy = queue.busy.saturating_sub(1);
        if queue.slots.is_empty() {
            self.queues.remove(strand);
        } else if queue.busy == 0 {
            self.ready.push_back(strand.clone());
        }
        self.loads.remove(&slot);
        Some(slot)
    }

    /// Lets a busy strand's slots go again.
    pub(super) fn put_back(&mut self, strand: Strand) {
        if let Some(queue) = self.queues.get_mut(&strand).filter(|queue| queue.busy > 0) {
            queue.busy = 0;
            self.ready.push_back(strand);
        }
    }

    /// Removes and returns a strand's slots, except those that are being published.
    pub(super) fn take_waiting(&mut self, strand: &Strand) -> VecDeque<Slot> {
        let Some(queue) = self.queues.get_mut(strand) else { return VecDeque::new() };
        let taken = queue.slots.split_off(queue.busy);
        if queue.busy == 0 {
            self.queues.remove(strand);
        }
        taken.iter().for_each(|slot| self.loads.remove(slot));
        taken
    }

    /// Marks the slots that a strand is publishing as held, and returns them as they were.
    pub(super) fn hold_busy(&mut self, strand: &Strand) -> Vec<Slot> {
        let Some(queue) = self.queues.get_mut(strand) else { return Vec::new() };
        let hold = |slot: &mut Slot| {
            let before = Slot { record: slot.record.clone(), origin: slot.origin };
            self.loads.remove(slot);
            slot.origin = Origin::Held { attempts: 0, is_in_line: true };
            self.loads.add(slot);
            before
        };
        queue.slots.iter_mut().take(queue.busy).map(hold).collect()
    }

    /// Removes and returns the slots that are `unwanted` and not being published.
    pub(super) fn take_where(&mut self, unwanted: impl Fn(&Slot) -> bool) -> Vec<Slot> {
        let mut taken = Vec::new();
        self.queues.retain(|_, queue| {
            if queue.slots.iter().skip(queue.busy).any(&unwanted) {
                for slot in queue.slots.split_off(queue.busy) {
                    if unwanted(&slot) { taken.push(slot) } else { queue.slots.push_back(slot) }
                }
            }
            !queue.slots.is_empty()
        });
        taken.iter().for_each(|slot| self.loads.remove(slot));
        taken
    }

    /// The strands that are not held and have more slots than this.
    pub(super) fn longer_than(&self, slots: usize) -> Vec<Strand> {
        let is_fresh = |slot: &Slot| !matches!(slot.origin, Origin::Held { .. });
        let long = |queue: &Queue| queue.slots.len() > slots && queue.slots.iter().all(is_fresh);
        let long = self.queues.iter().filter(|(_, queue)| long(queue));
        let mut strands = Vec::from_iter(long.map(|(strand, _)| strand.clone()));
        // The map's own order would differ between two runs of one seed.
        strands.sort_unstable();
        strands
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }
}
