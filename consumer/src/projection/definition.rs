use std::{fmt, marker::PhantomData, sync::Arc};

use futures_util::TryFutureExt;
use sendoff_outbox::{BoxError, Entry, Error, Event, Start};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    CheckpointStore, Database, Driver, Reducer, ResetHook, Table, TableChange, TxHandler,
    handlers::{EachEvent, Effect, EntryBatches, EventBatches, erase},
    routes::{ANY_VERSION, Routes},
};
use crate::Message;

/// How events become a read model. Where it is registered decides when it runs: see
/// [`CoordinatorBuilder`](super::CoordinatorBuilder).
///
/// Handlers must write only through their `Tx`, and name the table without a schema.
#[must_use]
pub struct Projection<D: Driver> {
    pub(super) name: String,
    pub(super) version: u32,
    pub(super) routes: Routes<D>,
    pub(super) table: Option<Table>,
    pub(super) on_reset: Vec<Box<dyn for<'a> ResetHook<'a, D>>>,
    pub(super) keeps_history: bool,
    accepts_gaps: bool,
    /// Set for side effects, which have no model.
    pub(super) start: Option<Start>,
    /// A mistake in the definition, reported at start-up.
    pub(super) mistake: Option<&'static str>,
}

impl<D: Driver> Projection<D> {
    /// Starts a projection with a kebab-case name, which is unique in its outbox.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            version: 1,
            routes: Routes::new(),
            table: None,
            on_reset: Vec::new(),
            keeps_history: true,
            accepts_gaps: false,
            start: None,
            mistake: None,
        }
    }

    /// Starts a projection that has no table, and acts on the world instead: in order, at least
    /// once, from `start` on, and never again. It cannot be rebuilt.
    pub fn side_effects(name: impl Into<String>, start: Start) -> SideEffects<D> {
        SideEffects(Self { start: Some(start), keeps_history: false, ..Self::new(name) })
    }

    /// Raise this whenever the handlers would build another model from the same events. Older
    /// replicas then stop, and the model is rebuilt. Default: 1.
    pub fn version(mut self, version: u32) -> Self {
        self.version = version;
        self
    }

    /// The one table that the handlers write to, and its columns as in `CREATE TABLE`. With it, a
    /// rebuild needs no downtime.
    pub fn table(self, name: impl Into<String>, columns: impl Into<String>) -> Self {
        self.with_table(Table {
            name: name.into(),
            columns: Some(columns.into()),
            tenant_column: None,
        })
    }

    /// The table's column for the tenant, which allows a rebuild for one tenant. It must hold
    /// the tenant of the entry's principal. Call this after `table`.
    pub fn tenant_column(mut self, column: impl Into<String>) -> Self {
        match &mut self.table {
            Some(table) => table.tenant_column = Some(column.into()),
            None => self.mistake = Some("has `tenant_column` before `table`"),
        }
        self
    }

    /// Applies each event of the type that `handler` takes.
    pub fn on<E>(mut self, handler: impl for<'a> TxHandler<'a, Message<E>, D>) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
    {
        self.routes.add(E::TYPE, E::VERSION, Arc::new(EachEvent(erase(handler))));
        self
    }

    /// Applies consecutive events of one type together.
    pub fn on_batch<E>(mut self, handler: impl for<'a> TxHandler<'a, Vec<Message<E>>, D>) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
    {
        self.routes.add(E::TYPE, E::VERSION, Arc::new(EventBatches(erase(handler))));
        self
    }

    /// Applies consecutive entries of any of these types together, undecoded. Each type must be in
    /// the coordinator's [`Catalog`](crate::Catalog).
    pub fn on_entries<'t>(
        mut self,
        event_types: impl IntoIterator<Item = &'t str>,
        handler: impl for<'a> TxHandler<'a, Vec<Entry>, D>,
    ) -> Self {
        let handler = Arc::new(EntryBatches(erase(handler)));
        event_types
            .into_iter()
            .for_each(|event_type| self.routes.add(event_type, ANY_VERSION, handler.clone()));
        self
    }

    /// Keeps the reducer's table.
    pub fn reducer<S: Serialize + DeserializeOwned + Send + 'static>(
        mut self,
        reducer: Reducer<S>,
    ) -> Self {
        let (table, reducer) = (reducer.table(), Arc::new(reducer));
        reducer.events().for_each(|(event_type, version)| {
            self.routes.add(event_type, version, reducer.clone())
        });
        self.with_table(table)
    }

    /// Empties the model before a rebuild in place. Without it, the table's rows are deleted.
    pub fn on_reset(mut self, hook: impl for<'a> ResetHook<'a, D>) -> Self {
        self.on_reset.push(Box::new(hook));
        self
    }

    /// Joins a projection that writes to the same table. The two run and are rebuilt as one, under
    /// this one's name and the sum of their versions.
    pub fn together_with(mut self, other: Self) -> Self {
        self.version = self.version.saturating_add(other.version);
        self.routes.join(other.routes);
        self.on_reset.extend(other.on_reset);
        self.keeps_history |= other.keeps_history;
        self.mistake =
            self.mistake.or(other.mistake).or(other.start.map(|_| "is joined with side effects"));
        other.table.into_iter().fold(self, Self::with_table)
    }

    /// Lets retention prune this projection's events, after which it cannot be rebuilt.
    pub fn allow_pruning(mut self) -> Self {
        self.keeps_history = false;
        self
    }

    /// Builds and rebuilds from the events that the journal still holds, although retention has
    /// pruned earlier ones. The model then lacks those.
    pub fn accept_pruned_history(mut self) -> Self {
        self.accepts_gaps = true;
        self
    }

    /// Creates the table unless it exists. Changing its columns is up to your own migrations.
    pub async fn migrate(
        &self,
        store: &impl CheckpointStore<D>,
        pool: &impl Database<D>,
    ) -> Result<(), Error> {
        let Some(table) = &self.table else { return Ok(()) };
        let mut session = pool.begin().await?;
        store.change_table(session.tx(), &self.name, table, TableChange::Create).await?;
        session.commit().await
    }

    /// The event types of which none may have been pruned.
    pub(super) fn needs(&self) -> Vec<String> {
        let needs_all = !self.accepts_gaps && self.start.is_none();
        self.routes.event_types().into_iter().filter(|_| needs_all).collect()
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> Error {
        Error::Projection { name: self.name.clone(), problem: problem.into() }
    }

    fn with_table(mut self, table: Table) -> Self {
        if self.table.as_ref().is_some_and(|own| own.name != table.name) {
            self.mistake = Some("has two tables; name neither, and give it `on_reset`");
        }
        self.table.get_or_insert(table);
        self
    }
}

/// A projection without a table; see [`Projection::side_effects`].
#[derive(Debug)]
#[must_use]
pub struct SideEffects<D: Driver>(Projection<D>);

impl<D: Driver> SideEffects<D> {
    /// Acts on each event of the type that `handler` takes. It is an ordinary consumer's handler.
    pub fn on<E, F, Failure>(
        mut self,
        handler: impl Fn(Message<E>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
        Failure: Into<BoxError> + 'static,
    {
        let handler = move |message| handler(message).map_err(Into::<BoxError>::into);
        self.0.routes.add(E::TYPE, E::VERSION, Arc::new(Effect(handler, PhantomData)));
        self
    }

    /// Raise this when the event types change. Older replicas then stop; nothing is replayed.
    pub fn version(self, version: u32) -> Self {
        Self(self.0.version(version))
    }
}

impl<D: Driver> From<SideEffects<D>> for Projection<D> {
    fn from(side_effects: SideEffects<D>) -> Self {
        side_effects.0
    }
}

impl<D: Driver> fmt::Debug for Projection<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projection")
            .field("name", &self.name)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
