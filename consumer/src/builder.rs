use std::{sync::Arc, time::Duration};

use futures_util::TryFutureExt;
use sendoff_outbox::{
    BoxError, Entry, Error, Event,
    internal::{check_duration, check_setting_name, ensure},
};
use serde::de::DeserializeOwned;
use tower::{Layer, service_fn};

use crate::{
    Catalog, Consumer, ConsumerBaseBuilder, HandlerService, Message, Middleware, Subscriber,
    Subscription, base::base_settings, consumer::Shared, middleware::Stack, router::Router,
};

/// Builds a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder {
    base: ConsumerBaseBuilder,
    subscriber: Arc<dyn Subscriber>,
    router: Router,
    middleware: Stack,
    concurrency: usize,
    prefetch: Option<u16>,
    shutdown_timeout: Duration,
}

impl ConsumerBuilder {
    pub(crate) fn new(base: ConsumerBaseBuilder, subscriber: Arc<dyn Subscriber>) -> Self {
        Self {
            base,
            subscriber,
            router: Router::default(),
            concurrency: 64,
            middleware: Stack::default(),
            prefetch: None,
            shutdown_timeout: Duration::from_secs(25),
        }
    }

    /// Handles the event that `handler` takes, and subscribes to its topic.
    ///
    /// `Ok` acknowledges. An error is retried and then dead-lettered; a
    /// [permanent](crate::Permanent) one, or a payload that does not fit, is dead-lettered at once.
    /// An older version of the event comes here too, unless it has a handler of its own.
    pub fn on<E, F, Failure>(
        mut self,
        handler: impl Fn(Message<E>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
        Failure: Into<BoxError> + 'static,
    {
        self.router.add_event(move |message| handler(message).map_err(Into::into));
        self
    }

    /// Subscribes to `topic`, and handles its entries whose type has no handler of its own.
    pub fn on_topic<F, Failure>(
        mut self,
        topic: impl Into<String>,
        handler: impl Fn(Entry) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
        Failure: Into<BoxError> + 'static,
    {
        self.router.add_topic(topic.into(), move |entry| handler(entry).map_err(Into::into));
        self
    }

    /// Wraps all handlers in tower middleware, which runs once per attempt, under the claim. The
    /// first layer added is the outermost.
    pub fn layer(mut self, layer: impl Middleware) -> Self {
        self.middleware.push(layer);
        self
    }

    /// Lifts old versions of events, with the catalog's upcasters, to those that the handlers take.
    pub fn catalog(mut self, catalog: &Catalog) -> Self {
        self.router.catalog = catalog.clone();
        self
    }

    /// The most handlers that run at once. A delivery that waits to retry takes no place.
    /// Default: 64.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.concurrency = handlers;
        self
    }

    /// The most messages that this replica takes from the broker before settling them.
    /// Default: four times the concurrency.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.prefetch = Some(messages);
        self
    }

    /// How long running handlers get to finish after `run_until`'s signal. Default: 25 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    base_settings!(base);

    /// Checks the settings and declares the group's queues, so its messages are kept from now on.
    pub async fn build(self) -> Result<Consumer, Error> {
        self.validate()?;
        let prefetch =
            self.prefetch.unwrap_or((self.concurrency * 4).try_into().unwrap_or(u16::MAX));
        let subscription = Subscription::new(&self.base.group, &self.router.topics, prefetch);
        let base = self.base.build()?;
        self.subscriber.setup(&subscription).await?;

        let router = Arc::new(self.router);
        let routes = router.clone();
        let handlers = HandlerService::new(service_fn(move |entry| routes.call(entry)));
        let handlers = self.middleware.wrap(handlers);
        Ok(Consumer(Arc::new(Shared {
            service: base.layer(handlers),
            base,
            router,
            subscriber: self.subscriber,
            subscription,
            concurrency: self.concurrency,
            shutdown_timeout: self.shutdown_timeout,
            running: Default::default(),
            intake: Default::default(),
        })))
    }

    fn validate(&self) -> Result<(), Error> {
        self.base.mode.admit("consumer's subscriber", self.subscriber.is_durable())?;
        if let Some(doubled) = &self.router.doubled {
            let remedy = "call both from one handler, or give each a group of its own";
            return Err(Error::Config(format!("{doubled} has two handlers; {remedy}")));
        }
        ensure(!self.router.topics.is_empty(), "the consumer has no handler; add one with `on`")?;
        self.router.topics.iter().try_for_each(|topic| check_setting_name("topic", topic))?;
        ensure((1..=65_535).contains(&self.concurrency), "`concurrency` must be from 1 to 65,535")?;
        ensure(self.prefetch != Some(0), "`prefetch` must be at least 1")?;
        check_duration("shutdown_timeout", self.shutdown_timeout, Duration::ZERO)
    }
}
