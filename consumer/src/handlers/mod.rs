//! The kinds of handler that a consumer takes, behind one signature.

mod batch;
mod router;
mod transactional;

use std::time::Duration;

use futures_util::future::BoxFuture;
use sendoff_outbox::{BoxError, Entry};
use serde::de::DeserializeOwned;

pub use batch::BatchResult;
pub(crate) use batch::batched;
pub(crate) use router::{Address, Plan, Router, by_version, unhandled};
pub(crate) use transactional::Transactions;
pub use transactional::TxClaimer;

use crate::{Message, PermanentError};

pub(crate) type Handler =
    Box<dyn Fn(Entry) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

/// The settings that handlers are made with, once the builder has them all.
pub(crate) struct Setup {
    pub(crate) group: String,
    pub(crate) remember: Duration,
    pub(crate) timeout: Duration,
    pub(crate) batch_size: usize,
}

/// What a handler takes.
pub(crate) trait Input: Sized + Send + 'static {
    fn read(entry: Entry) -> Result<Self, PermanentError>;
    fn entry(&self) -> &Entry;
}

impl<E: DeserializeOwned + Send + 'static> Input for Message<E> {
    fn read(entry: Entry) -> Result<Self, PermanentError> {
        Self::decode(entry)
    }

    fn entry(&self) -> &Entry {
        &self.entry
    }
}

impl Input for Entry {
    fn read(entry: Entry) -> Result<Self, PermanentError> {
        Ok(entry)
    }

    fn entry(&self) -> &Entry {
        self
    }
}

/// Calls `handler` for each entry.
pub(crate) fn single<I: Input, F, Failure>(
    handler: impl Fn(I) -> F + Send + Sync + 'static,
) -> Handler
where
    F: Future<Output = Result<(), Failure>> + Send + 'static,
    Failure: Into<BoxError>,
{
    let handler = std::sync::Arc::new(handler);
    Box::new(move |entry| {
        let handler = handler.clone();
        Box::pin(async move { handler(I::read(entry)?).await.map_err(Into::into) })
    })
}
