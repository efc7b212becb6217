use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_outbox::{Batch, Entry, Error, Lease, Position, ReadLimit, Record};
use sendoff_relay::{
    DeadEntry, Due, DueCursor, Held, Hold, Progress, Pruned, RelayStore, Resumed, State, Status,
    WaitingTopic,
};
use tokio::time::Instant;

use crate::{MemoryStore, journal::Follower};

/// The entries that a relay's position does not speak for.
#[derive(Default)]
pub(crate) struct Aside {
    held: BTreeMap<Position, HeldRow>,
    lines: HashMap<String, VecDeque<Position>>,
    with_outcome: BTreeSet<Position>,
    waiting: BTreeMap<String, WaitingTopic>,
}

struct HeldRow {
    hold: Hold,
    attempts: u32,
    due_at: Option<Instant>,
    dead: bool,
    error: String,
}

impl Aside {
    fn contains(&self, position: Position) -> bool {
        self.held.contains_key(&position) || self.with_outcome.contains(&position)
    }

    fn hold(&mut self, hold: &Hold) {
        self.held.entry(hold.position).or_insert_with(|| {
            let is_first = hold.key.as_ref().is_none_or(|key| {
                let line = self.lines.entry(key.clone()).or_default();
                line.push_back(hold.position);
                line.len() == 1
            });
            let due_at = is_first.then(Instant::now);
            HeldRow { hold: hold.clone(), attempts: 0, due_at, dead: false, error: String::new() }
        });
    }

    /// Returns the entry's key if its line is now empty.
    fn release(&mut self, position: Position) -> Option<String> {
        let emptied = self.leave_line(position);
        self.held.remove(&position);
        emptied
    }

    /// The same, for an entry that stays held.
    fn leave_line(&mut self, position: Position) -> Option<String> {
        let key = self.held.get_mut(&position)?.hold.key.take()?;
        let line = self.lines.get_mut(&key)?;
        line.remove(line.iter().position(|&held| held == position)?);
        let Some(next) = line.front().and_then(|next| self.held.get_mut(next)) else {
            return self.lines.remove(&key).map(|_| key);
        };
        if !next.dead {
            next.due_at.get_or_insert_with(Instant::now);
        }
        None
    }

    fn dead_row(&mut self, id: &str) -> Option<&mut HeldRow> {
        self.held.values_mut().find(|row| row.dead && row.hold.id == id)
    }
}

impl Follower {
    fn state_of(&self, position: Position, entry: &Entry) -> State {
        let waits =
            self.aside.waiting.get(entry.topic()).is_some_and(|topic| position > topic.position);
        match self.aside.held.get(&position) {
            Some(row) if row.dead => State::Dead,
            Some(_) => State::Pending,
            None if self.aside.with_outcome.contains(&position) => State::Published,
            None if waits => State::Pending,
            None if position <= self.position => State::Published,
            None if position <= self.claimed && self.live_owner().is_some() => State::Claiming,
            None => State::Pending,
        }
    }
}

#[async_trait]
impl RelayStore for MemoryStore {
    async fn resume(&self, lease: &Lease) -> Result<Resumed, Error> {
        let state = self.state();
        let aside = &state.follower(&lease.follower)?.aside;
        let ahead = lease.position + 1..;
        let held_ahead = aside.held.range(ahead.clone()).map(|(position, _)| position);
        Ok(Resumed {
            held_keys: aside.lines.keys().cloned().collect(),
            handled_ahead: held_ahead.chain(aside.with_outcome.range(ahead)).copied().collect(),
            waiting_topics: aside.waiting.values().cloned().collect(),
        })
    }

    async fn save(&self, lease: &Lease, progress: &Progress) -> Result<Vec<String>, Error> {
        let mut state = self.state();
        let follower = state.fenced(lease)?;
        (follower.position, follower.claimed) = (progress.position, progress.claimed);
        let aside = &mut follower.aside;
        progress.holds.iter().for_each(|hold| aside.hold(hold));
        let mut emptied = Vec::new();
        for failure in &progress.failures {
            if let Some(row) = aside.held.get_mut(&failure.position) {
                (row.attempts, row.error) = (failure.attempts, failure.error.clone());
                row.due_at = failure.retry_in.map(|delay| Instant::now() + delay);
                row.dead = failure.retry_in.is_none();
            }
            if failure.leaves_line {
                emptied.extend(aside.leave_line(failure.position));
            }
        }
        emptied.extend(progress.releases.iter().filter_map(|&position| aside.release(position)));
        aside.with_outcome.extend(progress.outcomes.iter().map(|(position, _)| position));
        aside.waiting.extend(
            progress.waiting_topics.iter().map(|waiting| (waiting.topic.clone(), waiting.clone())),
        );
        aside.waiting.retain(|topic, _| !progress.recovered_topics.contains(topic));
        Ok(emptied)
    }

    // Nothing here leaves dead rows behind, so it needs no cursor.
    async fn due(
        &self,
        relay: &str,
        cursor: DueCursor,
        skip: &[Position],
        limit: ReadLimit,
    ) -> Result<Due, Error> {
        let (state, now) = (self.state(), Instant::now());
        let aside = &state.follower(relay)?.aside;
        let skip: HashSet<_> = skip.iter().collect();
        let firsts = aside.held.iter().filter(|(position, _)| !skip.contains(position));
        let mut firsts: Vec<_> =
            firsts.filter_map(|(&position, row)| Some((row.due_at?, position))).collect();
        firsts.sort_unstable();
        let due = firsts.partition_point(|&(due_at, _)| due_at <= now).min(limit.entries);

        let mut entries = Vec::new();
        for (_, first) in &firsts[..due] {
            let line = aside.held[first].hold.key.as_ref().and_then(|key| aside.lines.get(key));
            let behind = line.into_iter().flatten().skip(1).take(limit.entries / due - 1);
            for position in std::iter::once(first).chain(behind) {
                let record =
                    Record { position: *position, entry: Ok(state.entries[position].0.clone()) };
                entries.push(Held {
                    record,
                    attempts: aside.held[position].attempts,
                    is_in_line: line.is_some(),
                });
            }
        }
        Ok(Due { entries, cursor, next_in: firsts.get(due).map(|&(due_at, _)| due_at - now) })
    }

    async fn read_topic(
        &self,
        relay: &str,
        topic: &str,
        after: Position,
        until: Position,
        limit: ReadLimit,
    ) -> Result<Batch, Error> {
        let state = self.state();
        let aside = &state.follower(relay)?.aside;
        Ok(state.read(after, until, limit, |position, entry| {
            entry.topic() == topic && !aside.contains(position)
        }))
    }

    async fn status(&self, relay: &str) -> Result<Status, Error> {
        let state = self.state();
        let follower = state.follower(relay)?;
        let mut status = Status {
            waiting_topics: follower.aside.waiting.values().cloned().collect(),
            ..Status::default()
        };
        for (&position, (entry, _)) in &state.entries {
            match follower.state_of(position, entry) {
                State::Pending => {
                    status.pending += 1;
                    status
                        .oldest_pending
                        .get_or_insert_with(|| entry.created_at().elapsed().unwrap_or_default());
                }
                State::Claiming => status.claiming += 1,
                State::Published => status.published += 1,
                State::Dead => status.dead += 1,
            }
        }
        Ok(status)
    }

    async fn dead(&self, relay: &str, limit: usize) -> Result<Vec<DeadEntry>, Error> {
        let state = self.state();
        let dead = state.follower(relay)?.aside.held.values().filter(|row| row.dead).take(limit);
        let entry = |row: &HeldRow| DeadEntry {
            id: row.hold.id.clone(),
            topic: state.entries[&row.hold.position].0.topic().to_owned(),
            key: row.hold.key.clone(),
            attempts: row.attempts,
            error: row.error.clone(),
        };
        Ok(dead.map(entry).collect())
    }

    async fn retry(&self, relay: &str, id: &str) -> Result<bool, Error> {
        let mut state = self.state();
        let Some(row) = state.follower_mut(relay)?.aside.dead_row(id) else { return Ok(false) };
        (row.dead, row.attempts, row.due_at) = (false, 0, Some(Instant::now()));
        Ok(true)
    }

    async fn discard(&self, relay: &str, id: &str) -> Result<bool, Error> {
        let mut state = self.state();
        let aside = &mut state.follower_mut(relay)?.aside;
        let Some(position) = aside.dead_row(id).map(|row| row.hold.position) else {
            return Ok(false);
        };
        aside.release(position);
        aside.with_outcome.insert(position);
        Ok(true)
    }

    async fn prune(&self, _: &str, retention: Duration, after: Position) -> Result<Pruned, Error> {
        let state = &mut *self.state();
        let positions = state.followers.values().flat_map(|follower| {
            follower.aside.waiting.values().map(|topic| topic.position).chain([follower.position])
        });
        let slowest = positions.min().unwrap_or(0);
        let is_due = |position: &Position, (entry, committed_at): &mut (Entry, Instant)| {
            committed_at.elapsed() >= retention
                && !state.projections.keep(entry.event_type())
                && !state
                    .followers
                    .values()
                    .any(|follower| follower.aside.held.contains_key(position))
        };
        let gone: Vec<_> =
            state.entries.extract_if(after + 1..after.max(slowest) + 1, is_due).collect();
        for (position, (entry, _)) in &gone {
            state.ids.remove(entry.id());
            let through =
                state.projections.pruned_through.entry(entry.event_type().to_owned()).or_default();
            *through = (*through).max(*position);
            for follower in state.followers.values_mut() {
                follower.aside.with_outcome.remove(position);
            }
        }
        Ok(Pruned { entries: gone.len() as u64, continue_after: None })
    }
}
