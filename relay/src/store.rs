use std::time::Duration;

use async_trait::async_trait;
use sendoff_outbox::{Batch, Error, Journal, Lease, Position, ReadLimit, Record};

use crate::{DeadEntry, Outcome, Status, WaitingTopic};

/// What a relay keeps beside its position: held entries, waiting topics and outcomes.
///
/// The held entries of a key form a line, in the order in which they were held. Only the first in
/// line can be due or dead. An entry without a key is a line of its own.
#[async_trait]
pub trait RelayStore: Journal {
    /// What a new holder of the lease must know before it reads on.
    async fn resume(&self, lease: &Lease) -> Result<Resumed, Error>;

    /// Applies all of `progress`, in the order of its fields, or fails with [`Error::LeaseLost`].
    /// Returns the keys whose lines it emptied.
    async fn save(&self, lease: &Lease, progress: &Progress) -> Result<Vec<String>, Error>;

    /// The held entries that have come due since `cursor`, except those at the positions in `skip`,
    /// each followed by some of the entries behind it in line.
    async fn due(
        &self,
        relay: &str,
        cursor: DueCursor,
        skip: &[Position],
        limit: ReadLimit,
    ) -> Result<Due, Error>;

    /// Like [`Journal::read`] for one topic, ending at `until` at the latest, and without the
    /// entries that are held or have an outcome.
    async fn read_topic(
        &self,
        relay: &str,
        topic: &str,
        after: Position,
        until: Position,
        limit: ReadLimit,
    ) -> Result<Batch, Error>;

    /// Counts the relay's entries by state.
    async fn status(&self, relay: &str) -> Result<Status, Error>;

    /// The first dead entries, by position.
    async fn dead(&self, relay: &str, limit: usize) -> Result<Vec<DeadEntry>, Error>;

    /// Makes a dead entry due, with fresh attempts. Returns whether it was dead.
    async fn retry(&self, relay: &str, id: &str) -> Result<bool, Error>;

    /// Gives a dead entry up, which lets its key go on. Returns whether it was dead.
    async fn discard(&self, relay: &str, id: &str) -> Result<bool, Error>;

    /// One bounded step of removing entries after a position that were cut longer than `retention`
    /// ago, that every follower and waiting topic has passed, and that no follower holds.
    ///
    /// A `follower` that is a consumer group leaves this to the relays, if there are any.
    async fn prune(
        &self,
        follower: &str,
        retention: Duration,
        after: Position,
    ) -> Result<Pruned, Error>;

    /// One bounded step of work that only serves operators' questions, such as indexing. Returns
    /// whether there may be more.
    async fn keep_up(&self) -> Result<bool, Error> {
        Ok(false)
    }
}

/// A relay's stored state, apart from its position.
#[derive(Debug, Default)]
pub struct Resumed {
    /// The keys that have held entries.
    pub held_keys: Vec<String>,
    /// The positions after the relay's own that are already held or have an outcome.
    pub handled_ahead: Vec<Position>,
    /// The waiting topics.
    pub waiting_topics: Vec<WaitingTopic>,
}

/// One write of a relay's progress.
#[derive(Debug, Default)]
pub struct Progress {
    /// Everything up to here is published, held, or of a waiting topic.
    pub position: Position,
    /// The end of the range that is being published.
    pub claimed: Position,
    /// Entries to add to the end of their lines, unless they are held already. One that is first
    /// in its line is due at once.
    pub holds: Vec<Hold>,
    /// Held entries that did not go out.
    pub failures: Vec<Failure>,
    /// Held entries that are done. The next in each line comes due.
    pub releases: Vec<Position>,
    /// Entries that are done without a confirm.
    pub outcomes: Vec<(Position, Outcome)>,
    /// Topics that began to wait, or whose position changed.
    pub waiting_topics: Vec<WaitingTopic>,
    /// Topics that have caught up.
    pub recovered_topics: Vec<String>,
}

/// An entry that moves to the held table.
#[derive(Clone, Debug)]
pub struct Hold {
    /// Its position.
    pub position: Position,
    /// Its id.
    pub id: String,
    /// Its key.
    pub key: Option<String>,
}

/// A held entry's new standing.
#[derive(Clone, Debug)]
pub struct Failure {
    /// Its position.
    pub position: Position,
    /// The attempts that it has spent in all.
    pub attempts: u32,
    /// When it is due again, or `None` if it is dead.
    pub retry_in: Option<Duration>,
    /// Why it did not go out.
    pub error: String,
    /// The kind of failure, if a consumer has named one.
    pub reason: Option<&'static str>,
    /// Whether it becomes a line of its own, so that its key goes on without it.
    pub leaves_line: bool,
}

/// Where the next search for due entries begins. Only the store gives the numbers a meaning, and
/// the default begins before all of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct DueCursor(pub [i64; 3]);

/// Held entries to publish.
#[derive(Debug, Default)]
pub struct Due {
    /// The entries, each line in its order.
    pub entries: Vec<Held>,
    /// For the next call.
    pub cursor: DueCursor,
    /// When the next call will find more, if the store knows.
    pub next_in: Option<Duration>,
}

/// A held entry.
#[derive(Debug)]
pub struct Held {
    /// The entry.
    pub record: Record,
    /// The attempts that it has spent.
    pub attempts: u32,
    /// Whether it is in its key's line.
    pub is_in_line: bool,
}

/// The result of one step of pruning.
#[derive(Clone, Copy, Debug)]
pub struct Pruned {
    /// How many entries went.
    pub entries: u64,
    /// Where the next step continues, or `None` when nothing more can go for now.
    pub continue_after: Option<Position>,
}
