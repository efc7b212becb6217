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

    /// Begins a handler's transaction, in which the [keys](crate::Ticket::key) are done for `remember`,
    /// or returns `None` if one is done already. It waits for another transaction that has one of
    /// them, and ends if its client idles for `patience`.
    async fn begin(
        &self,
        keys: &[String],
        remember: Duration,
        patience: Duration,
    ) -> Result<Option<Box<dyn Session<Self::Driver>>>, Error>;

    /// Appends other services' entries to the local journal, except those that it holds already.
    async fn ingest(&self, tx: Tx<'_, Self::Driver>, entries: &[Entry]) -> Result<(), Error>;
}

/// Runs one group's handlers in transactions.
pub(crate) struct Transactions<C> {
    claimer: Arc<C>,
    group: String,
    remember: Duration,
    patience: Duration,
}

impl<C: TxClaimer> Transactions<C> {
    pub(crate) fn new(claimer: Arc<C>, setup: &Setup) -> Self {
        Self {
            claimer,
            group: setup.group.clone(),
            remember: setup.remember,
            patience: setup.timeout,
        }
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
        let Some(mut session) = self.begin(&keys).await? else { return Ok(()) };
        handler.handle(input, session.tx()).await?;
        Ok(session.commit_checked().await?)
    }

    pub(crate) async fn ingest(&self, entries: Vec<Entry>) -> Result<(), BoxError> {
        let Some(mut session) = self.begin(&self.keys(&entries)).await? else { return Ok(()) };
        self.claimer.ingest(session.tx(), &entries).await?;
        Ok(session.commit().await?)
    }

    /// `None` is for a lone entry that has had its effect.
    async fn begin(
        &self,
        keys: &[String],
    ) -> Result<Option<Box<dyn Session<C::Driver>>>, BoxError> {
        let session = self.claimer.begin(keys, self.remember, self.patience).await?;
        if session.is_none() && keys.len() > 1 {
            Err("one is done already".into())
        } else {
            Ok(session)
        }
    }
}
