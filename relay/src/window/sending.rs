//! What leaves the window for the broker, and what the answers do to it.

use std::collections::BTreeMap;

use sendoff_outbox::{
    Entry, PublishError, RelayOutcome,
    internal::{pack, printable},
};

use super::{
    Strand, Window,
    holding::Setback,
    strands::{Origin, Slot},
};

/// So that a publish fits its deadline on a slow link too.
const PUBLISH_BYTES: usize = 512 << 10;
pub(super) const PACK_BYTES: usize = 256 << 10;

/// What one message carries: an entry, or several of one topic as a pack. Each has its strand.
pub(crate) enum Parcel {
    One(Strand, Entry),
    Pack(Vec<Strand>, Vec<Entry>),
}

impl Parcel {
    pub(crate) fn entries(&self) -> &[Entry] {
        match self {
            Self::One(_, entry) => std::slice::from_ref(entry),
            Self::Pack(_, entries) => entries,
        }
    }
}

#[derive(Default)]
struct OpenPack {
    strands: Vec<Strand>,
    entries: Vec<Entry>,
    weight: usize,
}

impl OpenPack {
    fn has_room(&self, entry: &Entry, limit: usize) -> bool {
        self.entries.len() < pack::MOST_ENTRIES && self.weight + pack::weight(entry) <= limit
    }

    fn add(&mut self, strand: &Strand, entry: Entry) {
        self.weight += pack::weight(&entry);
        self.strands.push(strand.clone());
        self.entries.push(entry);
    }

    fn close(&mut self) -> Option<Parcel> {
        let Self { mut strands, mut entries, .. } = std::mem::take(self);
        match entries.len() {
            0 | 1 => Some(Parcel::One(strands.pop()?, entries.pop()?)),
            _ => Some(Parcel::Pack(strands, entries)),
        }
    }
}

impl Window {
    /// About `limit` entries that may be published now. All of one strand are in one parcel.
    pub(crate) fn start_batch(&mut self, limit: usize) -> Vec<Parcel> {
        let (mut parcels, mut packs) = (Vec::new(), BTreeMap::<String, OpenPack>::new());
        let (mut count, mut bytes) = (0, 0);
        while count < limit
            && bytes < PUBLISH_BYTES
            && let Some((strand, entry)) = self.start_entry()
        {
            (count, bytes) = (count + 1, bytes + entry.size());
            let Some((topic, &heaviest)) = self.pack_limits.get_key_value(entry.topic()) else {
                parcels.push(Parcel::One(strand, entry));
                continue;
            };
            let open = match packs.get_mut(topic) {
                Some(open) => open,
                None => packs.entry(topic.clone()).or_default(),
            };
            if !open.has_room(&entry, heaviest) {
                parcels.extend(open.close());
            }
            open.add(&strand, entry);
            // A probe is one entry.
            if self.topics.is_closed(topic) {
                continue;
            }
            // A key has one message out at a time, so a hot one needs all the room that it can get.
            self.strands.start_more(&strand, |Slot { record, .. }| {
                let fits = |it: &&Entry| it.topic() == topic && open.has_room(it, heaviest);
                let Some(entry) =
                    record.entry.as_ref().ok().filter(fits).filter(|_| count < 2 * limit)
                else {
                    return false;
                };
                (count, bytes) = (count + 1, bytes + entry.size());
                open.add(&strand, entry.clone());
                true
            });
        }
        parcels.extend(packs.values_mut().filter_map(OpenPack::close));
        parcels
    }

    /// Makes the next strand busy. One whose first entry cannot go is held instead.
    fn start_entry(&mut self) -> Option<(Strand, Entry)> {
        loop {
            let (strand, slot) = self.strands.start_next()?;
            let gate = match slot.origin {
                Origin::Held { .. } => self.topics.pass(slot.record.topic()),
                Origin::Journal | Origin::Topic => Ok(()),
            };
            let attempt = slot.origin.attempts().saturating_add(1);
            match (slot.record.entry.clone(), gate) {
                (Err(row), _) => self.fail(&strand, &row.error, Setback::Fatal),
                (_, Err((wait, reason))) => self.fail(&strand, &reason, Setback::Postponed(wait)),
                (Ok(entry), Ok(())) => return Some((strand, entry.on_attempt(attempt))),
            }
        }
    }

    /// Takes the publisher's results for a batch.
    pub(crate) fn finish_batch(
        &mut self,
        parcels: &[Parcel],
        results: Vec<Result<(), PublishError>>,
    ) {
        let mut refused = BTreeMap::new();
        for (parcel, result) in parcels.iter().zip(results) {
            let topic = parcel.entries()[0].topic();
            let strands = match parcel {
                Parcel::One(strand, _) => std::slice::from_ref(strand),
                Parcel::Pack(strands, _) => strands,
            };
            let outcome = match (result, parcel) {
                (Ok(()), _) => Some(RelayOutcome::Published),
                (Err(PublishError::Unroutable), _) if self.policy.droppable.contains(topic) => {
                    Some(RelayOutcome::Dropped)
                }
                (Err(error @ (PublishError::Unroutable | PublishError::Refused(_))), _) => {
                    refused.entry(topic).or_insert_with(|| printable(&error.to_string()));
                    None
                }
                (Err(PublishError::Invalid(error)), Parcel::One(strand, _)) => {
                    self.fail(strand, &error, Setback::Attempt);
                    continue;
                }
                // No entry is to blame until it has failed alone.
                (Err(PublishError::Invalid(_)), Parcel::Pack(_, entries)) => {
                    let half = entries.iter().map(pack::weight).sum::<usize>() / 2;
                    self.pack_limits.entry(topic.to_owned()).and_modify(|it| *it = half.min(*it));
                    None
                }
                (Err(_), _) => None,
            };
            for strand in strands {
                match outcome {
                    Some(outcome) => self.succeed(strand, outcome),
                    None => self.strands.put_back(strand.clone()),
                }
            }
        }
        if !refused.is_empty() {
            self.make_wait(refused);
        }
    }
}
