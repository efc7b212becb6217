//! The kinds of handler, behind one trait.

use std::marker::PhantomData;

use async_trait::async_trait;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use sendoff_outbox::{BoxError, Entry};
use serde::de::DeserializeOwned;

use super::{CheckpointStore, Driver, Tx};
use crate::Message;

/// An `async fn(input, tx: Tx<'_, D>) -> Result<(), E>`, for any `E` that converts to a [`BoxError`].
/// For one that needs more than those two, see [`with_state`].
pub trait TxHandler<'a, Input, D: Driver>: Send + Sync + 'static {
    #[doc(hidden)]
    fn handle(&self, input: Input, tx: Tx<'a, D>) -> Call<'a>;
}

impl<'a, Input, D: Driver, H, F, E> TxHandler<'a, Input, D> for H
where
    H: Fn(Input, Tx<'a, D>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), E>> + Send + 'a,
    E: Into<BoxError> + 'static,
{
    fn handle(&self, input: Input, tx: Tx<'a, D>) -> Call<'a> {
        self(input, tx).map_err(Into::into).boxed()
    }
}

/// Makes a handler of an `async fn(state, input, tx)`, which gets a clone of `state` in each call.
/// A closure cannot do that, since Rust does not let its future borrow the transaction.
pub fn with_state<S, H>(state: S, handler: H) -> WithState<S, H> {
    WithState(state, handler)
}

/// The handler that [`with_state`] makes.
#[derive(Clone, Debug)]
pub struct WithState<S, H>(S, H);

impl<'a, Input, D: Driver, S, H, F, E> TxHandler<'a, Input, D> for WithState<S, H>
where
    S: Clone + Send + Sync + 'static,
    H: Fn(S, Input, Tx<'a, D>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), E>> + Send + 'a,
    E: Into<BoxError> + 'static,
{
    fn handle(&self, input: Input, tx: Tx<'a, D>) -> Call<'a> {
        self.1(self.0.clone(), input, tx).map_err(Into::into).boxed()
    }
}

/// An `async fn(tx: Tx<'_, D>) -> Result<(), E>`.
pub trait ResetHook<'a, D: Driver>: Send + Sync + 'static {
    #[doc(hidden)]
    fn reset(&self, tx: Tx<'a, D>) -> Call<'a>;
}

impl<'a, D: Driver, H, F, E> ResetHook<'a, D> for H
where
    H: Fn(Tx<'a, D>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), E>> + Send + 'a,
    E: Into<BoxError> + 'static,
{
    fn reset(&self, tx: Tx<'a, D>) -> Call<'a> {
        self(tx).map_err(Into::into).boxed()
    }
}

type Call<'a> = BoxFuture<'a, Result<(), BoxError>>;
type Erased<Input, D> = Box<dyn for<'a> Fn(Input, Tx<'a, D>) -> Call<'a> + Send + Sync>;

pub(super) fn erase<Input, D: Driver>(
    handler: impl for<'a> TxHandler<'a, Input, D>,
) -> Erased<Input, D> {
    Box::new(move |input, tx| handler.handle(input, tx))
}

/// Where a handler writes.
pub(super) struct Target<'a, D: Driver> {
    /// Side effects run outside any transaction.
    pub(super) tx: Option<Tx<'a, D>>,
    pub(super) store: &'a dyn CheckpointStore<D>,
    /// Whether other transactions may be applying events at the same time.
    pub(super) is_inline: bool,
}

impl<D: Driver> Target<'_, D> {
    pub(super) fn tx(&mut self) -> Result<Tx<'_, D>, BoxError> {
        Ok(self.tx.as_mut().ok_or("the handler has no transaction")?.reborrow())
    }
}

#[async_trait]
pub(super) trait Apply<D: Driver>: Send + Sync {
    async fn apply(&self, entries: &[Entry], target: &mut Target<'_, D>) -> Result<(), BoxError>;

    /// Whether it wants consecutive entries together.
    fn takes_batches(&self) -> bool {
        true
    }
}

pub(super) struct EachEvent<E, D: Driver>(pub(super) Erased<Message<E>, D>);

#[async_trait]
impl<E: DeserializeOwned + Send, D: Driver> Apply<D> for EachEvent<E, D> {
    async fn apply(&self, entries: &[Entry], target: &mut Target<'_, D>) -> Result<(), BoxError> {
        for entry in entries {
            self.0(Message::decode(entry.clone())?, target.tx()?).await?;
        }
        Ok(())
    }

    fn takes_batches(&self) -> bool {
        false
    }
}

pub(super) struct EventBatches<E, D: Driver>(pub(super) Erased<Vec<Message<E>>, D>);

#[async_trait]
impl<E: DeserializeOwned + Send, D: Driver> Apply<D> for EventBatches<E, D> {
    async fn apply(&self, entries: &[Entry], target: &mut Target<'_, D>) -> Result<(), BoxError> {
        let messages = entries.iter().cloned().map(Message::decode).collect::<Result<_, _>>()?;
        self.0(messages, target.tx()?).await
    }
}

pub(super) struct EntryBatches<D: Driver>(pub(super) Erased<Vec<Entry>, D>);

#[async_trait]
impl<D: Driver> Apply<D> for EntryBatches<D> {
    async fn apply(&self, entries: &[Entry], target: &mut Target<'_, D>) -> Result<(), BoxError> {
        self.0(entries.to_vec(), target.tx()?).await
    }
}

pub(super) struct Effect<E, H>(pub(super) H, pub(super) PhantomData<fn(E)>);

#[async_trait]
impl<E, H, F, D> Apply<D> for Effect<E, H>
where
    E: DeserializeOwned + Send,
    H: Fn(Message<E>) -> F + Send + Sync,
    F: Future<Output = Result<(), BoxError>> + Send,
    D: Driver,
{
    async fn apply(&self, entries: &[Entry], _: &mut Target<'_, D>) -> Result<(), BoxError> {
        for entry in entries {
            self.0(Message::decode(entry.clone())?).await?;
        }
        Ok(())
    }

    fn takes_batches(&self) -> bool {
        false
    }
}
