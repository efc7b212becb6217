use std::{
    any::Any,
    ops::{Deref, DerefMut},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_outbox::{AnyConnection, Error};

/// Names a database driver that handlers write with.
pub trait Driver: Send + Sync + 'static {
    /// What a [`Tx`] derefs to.
    type Connection: Any + Send + Sync;
}

/// A driver whose queries need the connection mutably. Its [`Tx`] is always made by [`Tx::exclusive`].
pub trait ExclusiveDriver: Driver {}

/// The transaction that a handler writes in. It derefs to the driver's connection, and has no
/// `commit`: the handler's rows commit with the checkpoint, the inbox row or the emit.
pub struct Tx<'a, D: Driver>(Borrow<'a, D::Connection>, Option<&'a (dyn Any + Send + Sync)>);

enum Borrow<'a, C> {
    Shared(&'a C),
    Exclusive(&'a mut C),
}

impl<'a, D: Driver> Tx<'a, D> {
    /// For adapters: a connection that is inside a transaction.
    pub fn exclusive(connection: &'a mut D::Connection) -> Self {
        Self(Borrow::Exclusive(connection), None)
    }

    /// For adapters whose driver is not an [`ExclusiveDriver`].
    pub fn shared(connection: &'a D::Connection) -> Self {
        Self(Borrow::Shared(connection), None)
    }

    /// For adapters: lends something of the pool's along with the connection.
    #[doc(hidden)]
    pub fn with_extra(self, extra: &'a (dyn Any + Send + Sync)) -> Self {
        Self(self.0, Some(extra))
    }

    #[doc(hidden)]
    pub fn extra<T: Any>(&self) -> Option<&T> {
        self.1?.downcast_ref()
    }

    /// The same transaction, for passing to a function by value.
    pub fn reborrow(&mut self) -> Tx<'_, D> {
        let connection = match &mut self.0 {
            Borrow::Shared(connection) => Borrow::Shared(*connection),
            Borrow::Exclusive(connection) => Borrow::Exclusive(*connection),
        };
        Tx(connection, self.1)
    }

    pub(super) fn of(connection: AnyConnection<'a>) -> Option<Self> {
        match connection {
            AnyConnection::Shared(connection) => connection.downcast_ref().map(Self::shared),
            AnyConnection::Exclusive(connection) => connection.downcast_mut().map(Self::exclusive),
        }
    }
}

impl<D: Driver> Deref for Tx<'_, D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        match &self.0 {
            Borrow::Shared(connection) => connection,
            Borrow::Exclusive(connection) => connection,
        }
    }
}

impl<D: ExclusiveDriver> DerefMut for Tx<'_, D> {
    fn deref_mut(&mut self) -> &mut D::Connection {
        match &mut self.0 {
            Borrow::Exclusive(connection) => connection,
            Borrow::Shared(_) => {
                unreachable!("the adapter shared an exclusive driver's connection")
            }
        }
    }
}

/// The application's pool, on which handlers' transactions run.
#[async_trait]
pub trait Database<D: Driver>: Send + Sync + 'static {
    /// Begins a READ COMMITTED transaction.
    async fn begin(&self) -> Result<Box<dyn Session<D>>, Error>;

    /// Also runs a statement in the store's own language, in as few round trips as it can, and returns
    /// its count of rows. The server ends the transaction if it idles for longer than `patience`.
    async fn begin_with(
        &self,
        _statement: &str,
        _params: &[String],
        _patience: Duration,
    ) -> Result<(Box<dyn Session<D>>, u64), Error> {
        Err(Error::Config("this database runs no statements".to_owned()))
    }
}

/// An open transaction. Dropping it rolls it back.
#[async_trait]
pub trait Session<D: Driver>: Send {
    /// For writing in it.
    fn tx(&mut self) -> Tx<'_, D>;

    /// Commits it.
    async fn commit(self: Box<Self>) -> Result<(), Error>;

    /// Commits it, and fails if an error that a handler swallowed has aborted it.
    async fn commit_checked(self: Box<Self>) -> Result<(), Error> {
        self.commit().await
    }
}
