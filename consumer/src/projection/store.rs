use async_trait::async_trait;
use sendoff_outbox::{Entry, Error, Lease, Position, ReplaySource};

use super::{Driver, Fault, Tx};

/// Keeps each projection's state, a JSON object that changes only by compare-and-swap.
///
/// Each projection is also a follower, named `projection#<name>`. While its state has
/// `"keeps_history": true` or a `"rebuild"`, entries of its `"event_types"` are not pruned.
#[async_trait]
pub trait ProjectionStates: ReplaySource {
    /// Checks that the store is ready, and records a projection at `position` unless it is known.
    /// Fails if another projection's state names the same `"table"`, or if an entry after
    /// `position` of a type that it `needs` has been pruned.
    async fn create(
        &self,
        name: &str,
        state: &str,
        position: Position,
        needs: &[String],
    ) -> Result<(), Error>;

    /// The projection's state and positions, read together.
    async fn load(&self, name: &str) -> Result<Checkpoint, Error>;

    /// Replaces the state unless it has changed since `revision`, and returns whether it did.
    /// With `fence`, the current lease ends at the same moment.
    async fn replace(
        &self,
        name: &str,
        revision: u64,
        state: &str,
        fence: bool,
    ) -> Result<bool, Error>;

    /// The first events that the projection has skipped.
    async fn skipped(&self, name: &str, limit: usize) -> Result<Vec<Fault>, Error>;
}

/// What a projection does inside its handlers' transaction, with driver `D`.
#[async_trait]
pub trait CheckpointStore<D: Driver>: ProjectionStates {
    /// Makes the transaction end if its client idles for as long as the lease. With `shadow`, the
    /// projection's table stands for its shadow until then.
    async fn prepare(
        &self,
        tx: Tx<'_, D>,
        name: &str,
        lease: &Lease,
        shadow: bool,
    ) -> Result<(), Error>;

    /// Moves a checkpoint and locks it until commit. Fails with [`Error::LeaseLost`] if the lease or
    /// the checkpoint is not as expected, and otherwise if the transaction is aborted, or has written
    /// outside the shadow that it was prepared for.
    async fn checkpoint(
        &self,
        tx: Tx<'_, D>,
        name: &str,
        lease: &Lease,
        step: Move,
    ) -> Result<(), Error>;

    /// Like [`ProjectionStates::replace`], failing with [`Error::LeaseLost`] where that returns `false`.
    async fn replace_in(
        &self,
        tx: Tx<'_, D>,
        name: &str,
        revision: u64,
        state: &str,
    ) -> Result<(), Error>;

    /// Records that an event was skipped.
    async fn record_skip(&self, tx: Tx<'_, D>, name: &str, fault: &Fault) -> Result<(), Error>;

    /// Whether the projection's table has any rows. Fails if it does not exist.
    async fn has_rows(&self, tx: Tx<'_, D>, name: &str, table: &Table) -> Result<bool, Error>;

    /// Changes the projection's table as a whole.
    async fn change_table(
        &self,
        tx: Tx<'_, D>,
        name: &str,
        table: &Table,
        change: TableChange<'_>,
    ) -> Result<(), Error>;

    /// The JSON in each of a reducer's rows. With `lock`, other transactions that lock the same
    /// keys wait for this one, even where there is no row yet.
    async fn load_rows(
        &self,
        tx: Tx<'_, D>,
        table: &str,
        keys: &[RowKey],
        lock: bool,
    ) -> Result<Vec<Option<String>>, Error>;

    /// Writes a reducer's rows, and deletes those that are `None`.
    async fn save_rows(
        &self,
        tx: Tx<'_, D>,
        table: &str,
        rows: &[(RowKey, Option<String>)],
    ) -> Result<(), Error>;

    /// Records that this version applied the entries inline. Fails unless the state's `"mode"` is
    /// `"inline"`: otherwise a coordinator would apply them again.
    async fn mark_inlined(
        &self,
        tx: Tx<'_, D>,
        name: &str,
        version: u32,
        entries: &[Entry],
    ) -> Result<(), Error>;

    /// Waits briefly for open writers of the journal, and keeps new ones out until commit.
    async fn lock_out_writers(&self, tx: Tx<'_, D>) -> Result<(), Error>;

    /// Makes sure that the transaction cannot commit.
    async fn abort(&self, tx: Tx<'_, D>);
}

/// A projection as it is stored.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// Its state.
    pub state: String,
    /// Rises with each change of the state.
    pub revision: u64,
    /// The checkpoint of [`Track::Live`].
    pub position: Position,
    /// The checkpoint of [`Track::Rebuild`].
    pub rebuild_position: Position,
}

/// One of a projection's two checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Track {
    /// That of the model that readers see.
    Live,
    /// That of a rebuild.
    Rebuild,
}

/// A change of a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    /// Which one.
    pub track: Track,
    /// Where it must be now.
    pub from: Position,
    /// Where it goes.
    pub to: Position,
}

/// A projection's table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// Its name, without a schema.
    pub name: String,
    /// Its columns in the store's language, or `None` for a reducer's.
    pub columns: Option<String>,
    /// The column that holds each row's tenant.
    pub tenant_column: Option<String>,
}

/// What can be done to a [`Table`] as a whole.
#[derive(Clone, Copy, Debug)]
pub enum TableChange<'a> {
    /// Create it unless it exists.
    Create,
    /// Delete its rows, or one tenant's.
    Clear(Option<&'a str>),
    /// Create an empty shadow of it, or fail with the reason why it cannot have one.
    CreateShadow,
    /// Replace its rows, or one tenant's, with the shadow's, and drop the shadow.
    Swap(Option<&'a str>),
    /// Drop the shadow, if there is one.
    DropShadow,
}

/// The tenant, empty for none, and the key of a reducer's row.
pub type RowKey = (String, String);
