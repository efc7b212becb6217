//! Async projections in memory. Tables are those of reducers; other handlers keep their own state.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use sendoff_consumer::projection::{
    Checkpoint, CheckpointStore, Database, Driver, ExclusiveDriver, Fault, Move, ProjectionStates,
    RowKey, Session, Table, TableChange, Track, Tx,
};
use sendoff_outbox::{Batch, Entry, Error, Lease, Position, ReadLimit, ReplaySource, Selection};
use serde_json::Value;

use crate::{MemoryStore, MemoryTransaction, journal::Follower, store::State};

/// The driver of projections on a [`MemoryStore`], which is also their pool. They cannot run inline.
#[derive(Debug)]
pub struct Memory;

impl Driver for Memory {
    type Connection = MemoryTransaction;
}

impl ExclusiveDriver for Memory {}

#[derive(Default)]
pub(crate) struct Projections {
    /// Each one's state and its revision.
    states: HashMap<String, (Value, u64)>,
    skipped: HashMap<String, BTreeMap<Position, Fault>>,
    /// By name, and whether it is the shadow.
    tables: HashMap<(String, bool), BTreeMap<RowKey, String>>,
    pub(crate) pruned_through: HashMap<String, Position>,
}

type Change = Box<dyn FnOnce(&mut State) + Send + Sync>;

/// What a transaction does to projections when it commits.
#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) changes: Vec<Change>,
    /// So that it reads its own writes.
    rows: HashMap<(String, RowKey), Option<String>>,
    in_shadow: bool,
}

impl Projections {
    pub(crate) fn keep(&self, event_type: &str) -> bool {
        self.states.values().any(|(state, _)| {
            (state["keeps_history"] == true || state.get("rebuild").is_some())
                && state["event_types"]
                    .as_array()
                    .is_some_and(|types| types.iter().any(|name| name == event_type))
        })
    }

    fn pruned_through(&self, event_types: &[String]) -> Position {
        event_types
            .iter()
            .filter_map(|name| self.pruned_through.get(name))
            .copied()
            .max()
            .unwrap_or(0)
    }

    fn has_revision(&self, name: &str, revision: u64) -> bool {
        self.states.get(name).is_some_and(|(_, current)| *current == revision)
    }
}

impl MemoryStore {
    /// The JSON in a reducer's row. `tenant` is empty for none.
    pub fn row(&self, table: &str, tenant: &str, key: &str) -> Option<String> {
        let tables = &self.state().projections.tables;
        tables.get(&(table.to_owned(), false))?.get(&(tenant.to_owned(), key.to_owned())).cloned()
    }
}

fn parse(state: &str) -> Result<Value, Error> {
    serde_json::from_str(state).map_err(|error| Error::backend("a projection's state", error))
}

fn follower(name: &str) -> String {
    format!("projection#{name}")
}

fn defer(
    tx: &mut MemoryTransaction,
    change: impl FnOnce(&mut State) + Send + Sync + 'static,
) -> Result<(), Error> {
    tx.pending.changes.push(Box::new(change));
    Ok(())
}

fn not_inline() -> Error {
    Error::Config("a projection cannot run inline on a `MemoryStore`".to_owned())
}

#[async_trait]
impl Database<Memory> for MemoryStore {
    async fn begin(&self) -> Result<Box<dyn Session<Memory>>, Error> {
        Ok(Box::new(self.begin()))
    }
}

#[async_trait]
impl Session<Memory> for MemoryTransaction {
    fn tx(&mut self) -> Tx<'_, Memory> {
        Tx::exclusive(self)
    }

    async fn commit(self: Box<Self>) -> Result<(), Error> {
        MemoryTransaction::commit(*self);
        Ok(())
    }
}

#[async_trait]
impl ReplaySource for MemoryStore {
    async fn replay(
        &self,
        after: Position,
        until: Position,
        selection: &Selection,
        limit: ReadLimit,
    ) -> Result<Batch, Error> {
        let (state, tenant) = (self.state(), selection.tenant.as_deref());
        Ok(state.read(after, until.min(state.head), limit, |_, entry| {
            selection.event_types.iter().any(|name| name == entry.event_type())
                && (tenant.is_none() || tenant == entry.principal().tenant_id())
        }))
    }

    async fn position_of(&self, id: &str) -> Result<Option<Position>, Error> {
        Ok(self
            .state()
            .entries
            .iter()
            .rfind(|(_, (entry, _))| entry.id() == id)
            .map(|(position, _)| *position))
    }

    async fn pruned_through(&self, event_types: &[String]) -> Result<Position, Error> {
        Ok(self.state().projections.pruned_through(event_types))
    }
}

#[async_trait]
impl ProjectionStates for MemoryStore {
    async fn create(
        &self,
        name: &str,
        state: &str,
        position: Position,
        needs: &[String],
    ) -> Result<(), Error> {
        let (mut store, state) = (self.state(), parse(state)?);
        let projections = &mut store.projections;
        let refuse = |problem: &str| {
            Err(Error::Projection { name: name.to_owned(), problem: problem.to_owned() })
        };
        if projections.states.contains_key(name) {
            return Ok(());
        } else if projections.pruned_through(needs) > position {
            return refuse("needs events that are pruned");
        } else if projections
            .states
            .values()
            .any(|(other, _)| state["table"].is_string() && other["table"] == state["table"])
        {
            return refuse("shares its table with another; join the two with `together_with`");
        }
        projections.states.insert(name.to_owned(), (state, 0));
        store.followers.insert(follower(name), Follower::projection_at(position));
        Ok(())
    }

    async fn load(&self, name: &str) -> Result<Checkpoint, Error> {
        let store = self.state();
        let Follower { position, claimed, .. } = *store.follower(&follower(name))?;
        let (state, revision) = &store.projections.states[name];
        Ok(Checkpoint {
            state: state.to_string(),
            revision: *revision,
            position,
            rebuild_position: claimed,
        })
    }

    async fn replace(
        &self,
        name: &str,
        revision: u64,
        state: &str,
        fence: bool,
    ) -> Result<bool, Error> {
        let mut store = self.state();
        if !store.projections.has_revision(name, revision) {
            return Ok(false);
        }
        store.projections.states.insert(name.to_owned(), (parse(state)?, revision + 1));
        store.follower_mut(&follower(name))?.lease.take_if(|_| fence);
        Ok(true)
    }

    async fn skipped(&self, name: &str, limit: usize) -> Result<Vec<Fault>, Error> {
        Ok(self
            .state()
            .projections
            .skipped
            .get(name)
            .into_iter()
            .flat_map(BTreeMap::values)
            .take(limit)
            .cloned()
            .collect())
    }
}

#[async_trait]
impl CheckpointStore<Memory> for MemoryStore {
    async fn prepare(
        &self,
        mut tx: Tx<'_, Memory>,
        _: &str,
        _: &Lease,
        shadow: bool,
    ) -> Result<(), Error> {
        tx.pending.in_shadow = shadow;
        Ok(())
    }

    async fn checkpoint(
        &self,
        mut tx: Tx<'_, Memory>,
        _: &str,
        lease: &Lease,
        step: Move,
    ) -> Result<(), Error> {
        fn of(follower: &mut Follower, track: Track) -> &mut Position {
            if track == Track::Live { &mut follower.position } else { &mut follower.claimed }
        }
        if *of(self.state().fenced(lease)?, step.track) != step.from {
            return Err(Error::LeaseLost);
        }
        let name = lease.follower.clone();
        defer(&mut tx, move |state| {
            state.followers.get_mut(&name).into_iter().for_each(|it| *of(it, step.track) = step.to)
        })
    }

    async fn replace_in(
        &self,
        mut tx: Tx<'_, Memory>,
        name: &str,
        revision: u64,
        state: &str,
    ) -> Result<(), Error> {
        if !self.state().projections.has_revision(name, revision) {
            return Err(Error::LeaseLost);
        }
        let (name, state) = (name.to_owned(), parse(state)?);
        defer(&mut tx, move |store| {
            drop(store.projections.states.insert(name, (state, revision + 1)))
        })
    }

    async fn record_skip(
        &self,
        mut tx: Tx<'_, Memory>,
        name: &str,
        fault: &Fault,
    ) -> Result<(), Error> {
        let (name, fault) = (name.to_owned(), fault.clone());
        defer(&mut tx, move |state| {
            drop(state.projections.skipped.entry(name).or_default().insert(fault.position, fault))
        })
    }

    async fn has_rows(&self, _: Tx<'_, Memory>, _: &str, table: &Table) -> Result<bool, Error> {
        Ok(self
            .state()
            .projections
            .tables
            .get(&(table.name.clone(), false))
            .is_some_and(|rows| !rows.is_empty()))
    }

    async fn change_table(
        &self,
        mut tx: Tx<'_, Memory>,
        _: &str,
        table: &Table,
        change: TableChange<'_>,
    ) -> Result<(), Error> {
        let (clears, swaps) = match change {
            TableChange::Create => return Ok(()),
            TableChange::CreateShadow | TableChange::DropShadow => (None, false),
            TableChange::Clear(tenant) => (Some(tenant.map(str::to_owned)), false),
            TableChange::Swap(tenant) => (Some(tenant.map(str::to_owned)), true),
        };
        let name = table.name.clone();
        defer(&mut tx, move |state| {
            let shadow = state.projections.tables.remove(&(name.clone(), true));
            let live = state.projections.tables.entry((name, false)).or_default();
            if let Some(only) = clears {
                live.retain(|(tenant, _), _| only.as_ref().is_some_and(|only| only != tenant));
            }
            live.extend(shadow.filter(|_| swaps).into_iter().flatten());
        })
    }

    async fn load_rows(
        &self,
        tx: Tx<'_, Memory>,
        table: &str,
        keys: &[RowKey],
        _: bool,
    ) -> Result<Vec<Option<String>>, Error> {
        let state = self.state();
        let stored = state.projections.tables.get(&(table.to_owned(), tx.pending.in_shadow));
        let row = |key: &RowKey| match tx.pending.rows.get(&(table.to_owned(), key.clone())) {
            Some(own) => own.clone(),
            None => stored?.get(key).cloned(),
        };
        Ok(keys.iter().map(row).collect())
    }

    async fn save_rows(
        &self,
        mut tx: Tx<'_, Memory>,
        table: &str,
        rows: &[(RowKey, Option<String>)],
    ) -> Result<(), Error> {
        tx.pending
            .rows
            .extend(rows.iter().map(|(key, row)| ((table.to_owned(), key.clone()), row.clone())));
        let (table, rows) = ((table.to_owned(), tx.pending.in_shadow), rows.to_vec());
        defer(&mut tx, move |state| {
            let table = state.projections.tables.entry(table).or_default();
            for (key, row) in rows {
                match row {
                    Some(row) => table.insert(key, row),
                    None => table.remove(&key),
                };
            }
        })
    }

    async fn mark_inlined(
        &self,
        _: Tx<'_, Memory>,
        _: &str,
        _: u32,
        _: &[Entry],
    ) -> Result<(), Error> {
        Err(not_inline())
    }

    async fn lock_out_writers(&self, _: Tx<'_, Memory>) -> Result<(), Error> {
        Err(not_inline())
    }

    // Only an inline projection calls it, and those never get a memory transaction.
    async fn abort(&self, _: Tx<'_, Memory>) {}
}
