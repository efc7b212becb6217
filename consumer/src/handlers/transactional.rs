use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_outbox::{BoxError, Entry, Error};

use super::Setup;
use crate::{
    Claimer,
    claimer::claim_key,
    projection::{Driver, Session, Tx, TxHandler},
};

/// A [`Claimer`] in the handlers' own database, so that a claim can commit with their rows.
#[async_trait]
pub trait TxClaimer: Claimer {
    /// What the handlers write with.
    type Driver: Driver;

    /// Begins a handler's transaction.
    async fn begin(&self) -> Result<Box<dyn Session<Self::Driver>>, Error>;

    /// Marks the [keys](crate::Ticket::key) done for `remember`, and commits. If one of them is done
    /// already, rolls back and returns `false`. Fails if the transaction is aborted.
    ///
    /// After this, [`Claimer::commit`] succeeds for the tickets that hold those keys.
    async fn commit_with(
        &self,
        session: Box<dyn Session<Self::Driver>>,
        keys: &[String],
        remember: Duration,
    ) -> Result<bool, Error>;

    /// Appends other services' entries to the local journal, except those that it holds already.
    async fn ingest(&self, tx: Tx<'_, Self::Driver>, entries: &[Entry]) -> Result<(), Error>;
}

/// Runs one group's handlers in transactions.
pub(crate) struct Transactions<C> {
    claimer: Arc<C>,
    group: String,
    remember: Duration,
}

impl<C: TxClaimer> Transactions<C> {
    pub(crate) fn new(claimer: Arc<C>, setup: &Setup) -> Self {
        Self { claimer, group: setup.group.clone(), remember: setup.remember }
    }

    pub(crate) fn keys<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>) -> Vec<String> {
        entries.into_iter().map(|entry| claim_key(&self.group, entry)).collect()
    }

    pub(crate) async fn handle<I>(
        &self,
        keys: Vec<String>,
        input: I,
        handler: &impl for<'a> TxHandler<'a, I, C::Driver>,
    ) -> Result<(), BoxError> {
        let mut session = self.claimer.begin().await?;
        handler(input, session.tx()).await.map_err(Into::into)?;
        self.commit(session, &keys).await
    }

    pub(crate) async fn ingest(&self, entries: Vec<Entry>) -> Result<(), BoxError> {
        let mut session = self.claimer.begin().await?;
        self.claimer.ingest(session.tx(), &entries).await?;
        self.commit(session, &self.keys(&entries)).await
    }

    async fn commit(
        &self,
        session: Box<dyn Session<C::Driver>>,
        keys: &[String],
    ) -> Result<(), BoxError> {
        let committed = self.claimer.commit_with(session, keys, self.remember).await?;
        // A lone entry that is done already has had its effect.
        if committed || keys.len() == 1 { Ok(()) } else { Err("one is done already".into()) }
    }
}
