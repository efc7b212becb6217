use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    sync::{Arc, Mutex, MutexGuard},
};

use async_trait::async_trait;
use sendoff_outbox::{
    AnyTransaction, BatchWriter, Commit, Entry, Error, Position, Transaction, Wakeups, Writer,
    internal::lock,
};
use tokio::time::Instant;

use crate::{
    journal::Follower,
    projections::{Pending, Projections},
};

/// A journal in this process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryStore {
    state: Arc<Mutex<State>>,
    pub(crate) wakeups: Wakeups,
}

#[derive(Default)]
pub(crate) struct State {
    /// With the time of each entry's commit, which is when it got its position.
    pub(crate) entries: BTreeMap<Position, (Entry, Instant)>,
    pub(crate) head: Position,
    /// Those of open transactions too.
    pub(crate) ids: HashSet<String>,
    pub(crate) followers: HashMap<String, Follower>,
    pub(crate) projections: Projections,
}

/// A transaction of a [`MemoryStore`]. Dropping it rolls it back.
#[must_use]
pub struct MemoryTransaction {
    store: MemoryStore,
    entries: Vec<Entry>,
    pub(crate) pending: Pending,
}

impl MemoryStore {
    /// An empty journal.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins a transaction.
    pub fn begin(&self) -> MemoryTransaction {
        MemoryTransaction { store: self.clone(), entries: Vec::new(), pending: Pending::default() }
    }

    /// The committed entries that are not pruned, in order.
    pub fn entries(&self) -> Vec<Entry> {
        self.state().entries.values().map(|(entry, _)| entry.clone()).collect()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl MemoryTransaction {
    /// Adds the transaction's entries to the journal.
    pub fn commit(mut self) {
        let mut state = self.store.state();
        for entry in self.entries.drain(..) {
            state.head += 1;
            let position = state.head;
            state.entries.insert(position, (entry, Instant::now()));
        }
        self.pending.changes.drain(..).for_each(|change| change(&mut state));
        self.store.wakeups.committed();
    }
}

impl Drop for MemoryTransaction {
    fn drop(&mut self) {
        let mut state = self.store.state();
        for entry in &self.entries {
            state.ids.remove(entry.id());
        }
    }
}

impl Transaction<MemoryStore> for MemoryTransaction {
    async fn append(&mut self, store: &MemoryStore, entries: &[Entry]) -> Result<(), Error> {
        if !Arc::ptr_eq(&store.state, &self.store.state) {
            return Err(Error::ForeignTransaction("transaction of another MemoryStore"));
        }
        let ids: HashSet<_> = entries.iter().map(|entry| entry.id().to_owned()).collect();
        let mut state = store.state();
        if ids.len() < entries.len() || !ids.is_disjoint(&state.ids) {
            return Err(Error::DuplicateId);
        }
        state.ids.extend(ids);
        self.entries.extend_from_slice(entries);
        Ok(())
    }
}

impl Commit<MemoryStore> for MemoryTransaction {
    async fn commit(self) -> Result<(), Error> {
        self.commit();
        Ok(())
    }
}

#[async_trait]
impl Writer for MemoryStore {
    async fn write(&self, tx: &mut AnyTransaction<'_>, entry: &Entry) -> Result<(), Error> {
        self.write_batch(tx, std::slice::from_ref(entry)).await
    }

    fn is_durable(&self) -> bool {
        false
    }
}

#[async_trait]
impl BatchWriter for MemoryStore {
    async fn write_batch(
        &self,
        tx: &mut AnyTransaction<'_>,
        entries: &[Entry],
    ) -> Result<(), Error> {
        tx.append(self, entries).await
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("head", &self.state().head).finish_non_exhaustive()
    }
}

impl fmt::Debug for MemoryTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryTransaction").field("entries", &self.entries).finish_non_exhaustive()
    }
}
