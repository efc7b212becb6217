//! The builder's methods that add a handler.

use std::sync::Arc;

use futures_util::FutureExt;
use sendoff_outbox::{BoxError, Entry, Event};
use serde::de::DeserializeOwned;

use super::ConsumerBuilder;
use crate::{
    BatchResult, Message, RetryPolicy, TxClaimer,
    handlers::{Address, Handler, Input, Plan, Setup, Transactions, batched, single},
    projection::TxHandler,
};

impl<C> ConsumerBuilder<C> {
    /// Handles the event that `handler` takes, and subscribes to its topic.
    ///
    /// `Ok` acknowledges. An error is retried and then dead-lettered; a
    /// [permanent](crate::Permanent) one, or a payload that does not fit, is dead-lettered at once.
    /// An older version of the event comes here too, unless it has a handler of its own.
    pub fn on<E, F, Failure>(
        self,
        handler: impl Fn(Message<E>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
        Failure: Into<BoxError> + 'static,
    {
        self.add(Address::event::<E>(), |_| single(handler))
    }

    /// Subscribes to `topic`, and handles its entries whose type has no handler of its own.
    ///
    /// The word `*` stands for any one word, and a last `>` for one or more, as in `order.>`. Where
    /// patterns overlap, the first one added handles the entry.
    pub fn on_topic<F, Failure>(
        self,
        topic: impl Into<String>,
        handler: impl Fn(Entry) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
        Failure: Into<BoxError> + 'static,
    {
        self.add(Address::topic(topic.into()), |_| single(handler))
    }

    /// Like [`on`](Self::on), for all the messages that are waiting, each of another key.
    ///
    /// After one error for the whole batch, each message is tried alone, so work that the batch had
    /// done is done again. To avoid that, return a `Vec` with a result for each.
    pub fn on_batch<E, F>(
        self,
        handler: impl Fn(Vec<Message<E>>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
        F: Future<Output: BatchResult> + Send + 'static,
    {
        self.add_batched(Address::event::<E>(), |setup| {
            batched(setup, move |messages| {
                let count = messages.len();
                handler(messages).map(move |result| result.into_results(count)).boxed()
            })
        })
    }

    /// Gives the handler that was added last a retry policy of its own.
    pub fn with_retry(mut self, policy: RetryPolicy) -> Self {
        match self.plans.last_mut() {
            Some(plan) => plan.policy = Some(policy),
            None => self.mistake = Some("`with_retry` must follow the handler that it is for"),
        }
        self
    }

    fn add(
        mut self,
        address: Address,
        make: impl FnOnce(&Setup) -> Handler + Send + 'static,
    ) -> Self {
        self.plans.push(Plan {
            address,
            policy: None,
            is_transactional: false,
            make: Box::new(make),
        });
        self
    }

    fn add_batched(
        mut self,
        address: Address,
        make: impl FnOnce(&Setup) -> Handler + Send + 'static,
    ) -> Self {
        self.has_batches = true;
        self.add(address, make)
    }
}

impl<C: TxClaimer> ConsumerBuilder<C> {
    /// Like [`on`](Self::on), in a transaction. The handler's rows, the entries that it emits and the
    /// record that the message is done commit together, so they happen exactly once.
    pub fn on_tx<E>(self, handler: impl for<'a> TxHandler<'a, Message<E>, C::Driver>) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
    {
        let claimer = self.claimer.clone();
        self.add(Address::event::<E>(), |setup| {
            let shared = Arc::new((Transactions::new(claimer, setup), handler));
            single(move |message: Message<E>| {
                let shared = shared.clone();
                async move {
                    let (transactions, handler) = &*shared;
                    transactions.handle(transactions.keys([&message.entry]), message, handler).await
                }
            })
        })
        .transactional()
    }

    /// Like [`on_tx`](Self::on_tx), with one transaction for all the messages that are waiting. If it
    /// fails, each is tried alone.
    pub fn on_batch_tx<E>(
        self,
        handler: impl for<'a> TxHandler<'a, Vec<Message<E>>, C::Driver>,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
    {
        let claimer = self.claimer.clone();
        self.add_batched(Address::event::<E>(), |setup| {
            let shared = Arc::new((Transactions::new(claimer, setup), handler));
            batched(setup, move |messages: Vec<Message<E>>| {
                let shared = shared.clone();
                Box::pin(async move {
                    let ((transactions, handler), count) = (&*shared, messages.len());
                    let keys = transactions.keys(messages.iter().map(Input::entry));
                    transactions.handle(keys, messages, handler).await.into_results(count)
                })
            })
        })
        .transactional()
    }

    /// Appends another service's entries of `topic` to the local journal, once each, for projections
    /// and groups to follow. No relay sends them on.
    ///
    /// The group is then [`ordered`](Self::ordered), and by default a dead letter blocks its key.
    pub fn ingest(mut self, topic: impl Into<String>) -> Self {
        let topic = topic.into();
        self.ingested.push(topic.clone());
        self.order.get_or_insert(crate::OnDeadLetter::BlockKey);
        let claimer = self.claimer.clone();
        self.add_batched(Address::topic(topic), |setup| {
            let transactions = Arc::new(Transactions::new(claimer, setup));
            batched(setup, move |entries: Vec<Entry>| {
                let (transactions, count) = (transactions.clone(), entries.len());
                Box::pin(async move { transactions.ingest(entries).await.into_results(count) })
            })
        })
        .transactional()
    }

    fn transactional(mut self) -> Self {
        self.plans.last_mut().into_iter().for_each(|plan| plan.is_transactional = true);
        self
    }
}
