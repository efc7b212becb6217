mod handlers;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sendoff_outbox::{
    Error, PlainJson, Start,
    internal::{check_duration, check_pattern, ensure, overlap},
};
use tower::{layer::util::Identity, service_fn};

use crate::{
    Breaker, Catalog, Claimer, Consumer, ConsumerBase, ConsumerBaseBuilder, HandlerService,
    KeyOrder, Middleware, OnDeadLetter, RetryPolicy, Subscriber, Subscription,
    base::base_settings,
    breaker::Circuit,
    consumer::Shared,
    handlers::{Plan, Router, Setup},
    layers::{RetryLayer, Rules, Waits},
    middleware::Stack,
};

/// Builds a [`Consumer`] whose claimer is a `C`.
#[must_use]
pub struct ConsumerBuilder<C> {
    base: ConsumerBaseBuilder,
    claimer: Arc<C>,
    subscriber: Arc<dyn Subscriber>,
    plans: Vec<Plan>,
    has_batches: bool,
    ingested: Vec<String>,
    mistake: Option<&'static str>,
    catalog: Catalog,
    plain_json: Vec<(String, PlainJson)>,
    middleware: Stack,
    order: Option<OnDeadLetter>,
    start: Option<Start>,
    breaker: Option<Breaker>,
    waits: Waits,
    concurrency: usize,
    batch_size: usize,
    prefetch: Option<u16>,
    shutdown_timeout: Duration,
}

impl<C: Claimer> ConsumerBuilder<C> {
    pub(crate) fn new(group: String, subscriber: Arc<dyn Subscriber>, claimer: C) -> Self {
        let claimer = Arc::new(claimer);
        Self {
            base: ConsumerBaseBuilder::new(group, claimer.clone(), RetryPolicy::new()),
            claimer,
            subscriber,
            plans: Vec::new(),
            has_batches: false,
            ingested: Vec::new(),
            mistake: None,
            catalog: Catalog::new(),
            plain_json: Vec::new(),
            middleware: Stack::default(),
            order: None,
            start: None,
            breaker: Some(Breaker::default()),
            waits: Waits::InBroker,
            concurrency: 64,
            batch_size: 500,
            prefetch: None,
            shutdown_timeout: Duration::from_secs(25),
        }
    }
}

impl<C> ConsumerBuilder<C> {
    /// Handles each key in order, across replicas and redeliveries, and different keys in parallel.
    /// A key waits while one of its messages is retried.
    pub fn ordered(mut self, on_dead_letter: OnDeadLetter) -> Self {
        self.order = Some(on_dead_letter);
        self
    }

    /// Where a new group begins. One that follows the journal needs this if its topics have history, and
    /// also for a topic that it adds later.
    pub fn start_at(mut self, start: Start) -> Self {
        self.start = Some(start);
        self
    }

    /// Reads the messages of `topic`, which may be a pattern, as plain JSON from another producer.
    pub fn plain_json(mut self, topic: impl Into<String>, reader: PlainJson) -> Self {
        self.plain_json.push((topic.into(), reader));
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
        self.catalog = catalog.clone();
        self
    }

    /// The breaker that each handler gets, or `None`. Default: it opens after 20 messages, and
    /// probes every second.
    pub fn breaker(mut self, breaker: impl Into<Option<Breaker>>) -> Self {
        self.breaker = breaker.into();
        self
    }

    /// The most handlers that run at once. A delivery that waits to retry takes no place.
    /// Default: 64.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.concurrency = handlers;
        self
    }

    /// The most messages in one call of a batch handler. Default: 500.
    pub fn batch_size(mut self, messages: usize) -> Self {
        self.batch_size = messages;
        self
    }

    /// The most messages that this replica takes from the broker before settling them. Default: four
    /// times the concurrency, and at least 1,000 in a group that is ordered or has batches.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.prefetch = Some(messages);
        self
    }

    /// How long running handlers get to finish after `run_until`'s signal. Default: 25 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    /// For the test kit: every retry follows at once, and there is no breaker.
    #[doc(hidden)]
    pub fn without_waits(mut self) -> Self {
        (self.waits, self.breaker) = (Waits::Skipped, None);
        self
    }

    base_settings!(base);

    /// Checks the settings and declares the group's queues, so its messages are kept from now on.
    pub async fn build(self) -> Result<Consumer, Error> {
        self.validate()?;
        let subscription = self.subscription();
        let (policy, mut base) = (self.base.policy.clone(), self.base.build()?);
        let setup = Setup {
            group: subscription.group.clone(),
            remember: base.claim.0.settings.remember,
            timeout: base.timeout,
            batch_size: self.batch_size,
        };
        let rules = |own: Option<RetryPolicy>| Rules {
            policy: own.unwrap_or_else(|| policy.clone()),
            circuit: self.breaker.map(Circuit::new),
            waits: self.waits,
            metrics: base.observers.metrics.clone(),
            untold: Default::default(),
        };
        let router = Arc::new(Router::new(self.plans, &setup, self.catalog, rules)?);
        base = ConsumerBase { retry: RetryLayer::by(router.clone()), ..base };
        base.claim.0.claimer.prepare().await?;
        self.subscriber.setup(&subscription).await?;

        let routes = router.clone();
        let handlers = HandlerService::new(service_fn(move |entry| routes.call(entry)));
        let handlers = self.middleware.wrap(handlers);
        Ok(Consumer(Arc::new(Shared {
            service: base.stack(base.claim_layer(), handlers.clone()),
            unleased_service: base.stack(Identity::new(), handlers),
            base,
            router,
            plain_json: self.plain_json,
            subscriber: self.subscriber,
            subscription,
            concurrency: self.concurrency,
            shutdown_timeout: self.shutdown_timeout,
            running: Default::default(),
            intake: Default::default(),
            is_paused: Default::default(),
            blocked_keys: Default::default(),
        })))
    }

    fn subscription(&self) -> Subscription {
        let topics: BTreeSet<_> = self.plans.iter().map(|plan| &plan.address.topic).collect();
        let least = if self.has_batches || self.order.is_some() { 1000 } else { 1 };
        let usual = (self.concurrency * 4).max(least).try_into().unwrap_or(u16::MAX);
        Subscription {
            order: self.order,
            start: self.start,
            ..Subscription::new(&self.base.group, topics, self.prefetch.unwrap_or(usual))
        }
    }

    fn validate(&self) -> Result<(), Error> {
        self.base.mode.admit("consumer's subscriber", self.subscriber.is_durable())?;
        self.mistake.map_or(Ok(()), |mistake| Err(Error::Config(mistake.to_owned())))?;
        ensure(!self.plans.is_empty(), "the consumer has no handler; add one with `on`")?;
        let topics = self.plans.iter().map(|plan| &plan.address.topic);
        topics
            .chain(self.plain_json.iter().map(|(it, _)| it))
            .try_for_each(|it| check_pattern(it))?;
        for topic in &self.ingested {
            let handlers = self.plans.iter().filter(|plan| overlap(&plan.address.topic, topic));
            let ingests = self.ingested.iter().filter(|other| overlap(other, topic));
            let rule = format!(
                "what another handler takes of `{topic}` would not be ingested; give that handler a \
                 group of its own"
            );
            ensure(handlers.count() == ingests.count(), &rule)?;
        }
        ensure(
            self.order.is_none() || self.subscriber.key_order() != KeyOrder::Unsupported,
            "this transport cannot keep keys in order; leave `ordered` out, or use another",
        )?;
        ensure(
            self.order.is_none() || self.base.claims.policy == crate::ClaimPolicy::FailClosed,
            "an ordered group needs its claims; leave `ClaimPolicy::FailOpen` out",
        )?;
        if let Some(Breaker { messages, probe_interval }) = self.breaker {
            ensure((2..=100_000).contains(&messages), "a breaker takes 2 to 100,000 messages")?;
            check_duration("probe_interval", probe_interval, Duration::from_millis(1))?;
        }
        ensure((1..=65_535).contains(&self.concurrency), "`concurrency` must be from 1 to 65,535")?;
        ensure((1..=10_000).contains(&self.batch_size), "`batch_size` must be from 1 to 10,000")?;
        ensure(self.prefetch != Some(0), "`prefetch` must be at least 1")?;
        check_duration("shutdown_timeout", self.shutdown_timeout, Duration::ZERO)
    }
}
