use std::{fmt, sync::Arc};

use sendoff_consumer::{Claimer, GroupAdmin};
use sendoff_postgres::Postgres;

/// Looks into one outbox, and repairs it, without the application's code. Cheap to clone.
#[derive(Clone)]
#[must_use]
pub struct Operator {
    pub(crate) store: Postgres,
    pub(crate) brokers: Vec<Arc<dyn GroupAdmin>>,
    pub(crate) claimer: Option<Arc<dyn Claimer>>,
}

/// Whether a call that destroys or repeats something does so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Run {
    /// It only says what it would do.
    Dry,
    /// It does it.
    Real,
}

impl Operator {
    /// One that sees the journal, its relays, its projections and the groups that follow it.
    pub fn new(store: &Postgres) -> Self {
        Self { store: store.clone(), brokers: Vec::new(), claimer: None }
    }

    /// Adds a broker's groups and their dead letters.
    pub fn broker(mut self, broker: &(impl GroupAdmin + Clone)) -> Self {
        self.brokers.push(Arc::new(broker.clone()));
        self
    }

    /// Has [`doctor`](Self::doctor) check the store of claims too.
    pub fn claimer(self, claimer: impl Claimer) -> Self {
        Self { claimer: Some(Arc::new(claimer)), ..self }
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("store", &self.store).finish_non_exhaustive()
    }
}
