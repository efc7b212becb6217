use std::{any::Any, marker::PhantomData};

use futures_util::future::BoxFuture;

use crate::{Entry, Error};

/// A driver's open transaction, in which entries can be added to a `Store`.
///
/// Pools and bare connections do not implement it, so an entry cannot commit apart from its data.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction",
    label = "an entry must commit together with your data",
    note = "begin a transaction and pass `&mut tx`; sqlx, sea-orm and diesel-async each need sendoff's feature of that name"
)]
pub trait Transaction<Store>: Send {
    /// Adds all the entries, in order, or none.
    fn append(
        &mut self,
        store: &Store,
        entries: &[Entry],
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// Removes the scheduled entry with this id, and returns whether it was still waiting.
    fn cancel(
        &mut self,
        store: &Store,
        id: &str,
    ) -> impl Future<Output = Result<bool, Error>> + Send;

    /// The driver's connection, for inline projections to write on.
    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        None
    }
}

/// A driver's connection, borrowed the way that its queries need it.
pub enum AnyConnection<'a> {
    /// For a driver whose queries take `&self`.
    Shared(&'a (dyn Any + Send + Sync)),
    /// For a driver whose queries take `&mut self`.
    Exclusive(&'a mut (dyn Any + Send + Sync)),
}

/// A transaction that [`Outbox::commit`](crate::Outbox::commit) can end.
pub trait Commit<Store>: Transaction<Store> {
    /// Commits with the driver's own call.
    fn commit(self) -> impl Future<Output = Result<(), Error>> + Send;
}

/// The caller's transaction with its driver erased, as emitters and writers receive it.
pub struct AnyTransaction<'a>(Box<dyn Erased + 'a>);

impl<'a> AnyTransaction<'a> {
    /// Erases the driver.
    pub fn new<S: Any + Sync>(tx: &'a mut impl Transaction<S>) -> Self {
        Self(Box::new(Typed(tx, PhantomData)))
    }

    /// Adds the entries to `store`, or fails if the transaction is one of another kind of store.
    pub async fn append(
        &mut self,
        store: &(dyn Any + Sync + Send),
        entries: &[Entry],
    ) -> Result<(), Error> {
        self.0.append(store, entries)?.await
    }

    /// See [`Transaction::cancel`].
    pub async fn cancel(
        &mut self,
        store: &(dyn Any + Sync + Send),
        id: &str,
    ) -> Result<bool, Error> {
        self.0.cancel(store, id)?.await
    }

    /// See [`Transaction::connection`].
    pub fn connection(&mut self) -> Option<AnyConnection<'_>> {
        self.0.connection()
    }
}

type Call<'a, T> = Result<BoxFuture<'a, Result<T, Error>>, Error>;

trait Erased: Send {
    fn append<'a>(&'a mut self, store: &'a dyn Any, entries: &'a [Entry]) -> Call<'a, ()>;
    fn cancel<'a>(&'a mut self, store: &'a dyn Any, id: &'a str) -> Call<'a, bool>;
    fn connection(&mut self) -> Option<AnyConnection<'_>>;
}

struct Typed<'a, T, S>(&'a mut T, PhantomData<fn(&S)>);

impl<T, S: Any> Typed<'_, T, S> {
    fn own(store: &dyn Any) -> Result<&S, Error> {
        store.downcast_ref().ok_or_else(|| Error::ForeignTransaction(std::any::type_name::<T>()))
    }
}

impl<T: Transaction<S>, S: Any + Sync> Erased for Typed<'_, T, S> {
    fn append<'a>(&'a mut self, store: &'a dyn Any, entries: &'a [Entry]) -> Call<'a, ()> {
        Ok(Box::pin(self.0.append(Self::own(store)?, entries)))
    }

    fn cancel<'a>(&'a mut self, store: &'a dyn Any, id: &'a str) -> Call<'a, bool> {
        Ok(Box::pin(self.0.cancel(Self::own(store)?, id)))
    }

    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        self.0.connection()
    }
}
