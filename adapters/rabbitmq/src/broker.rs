use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_outbox::{
    Check, Condition, Error, Format, Metrics,
    internal::{check_duration, check_setting_name, tolerate_outage, url_from_env},
};
use tokio::time::Instant;

use crate::{
    layout::{Queue, Queues, Route, Routes},
    link::Link,
    sender::Sender,
};

/// A RabbitMQ broker, for relays and consumers alike. Cheap to clone, and reconnects by itself.
///
/// By default, entries go to one durable topic exchange, with the topic as the routing key and the
/// envelope as the body.
#[derive(Clone)]
pub struct RabbitMq(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) exchange: String,
    routes: Option<Routes>,
    pub(crate) queues: Option<Queues>,
    pub(crate) format: Format,
    pub(crate) sender: Sender,
    pub(crate) receiver: Link,
    pub(crate) metrics: Metrics,
    /// The last size that the broker refused, and when.
    pub(crate) refused_size: Mutex<Option<(usize, Instant)>>,
}

/// Builds a [`RabbitMq`].
#[must_use]
pub struct RabbitMqBuilder {
    url: String,
    exchange: String,
    routes: Option<Routes>,
    queues: Option<Queues>,
    format: Format,
    ca_file: Option<PathBuf>,
    timeout: Duration,
    metrics: Metrics,
}

impl RabbitMq {
    /// Connects with the default settings.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Connects to `AMQP_URL` with the default settings.
    pub async fn from_env() -> Result<Self, Error> {
        Self::connect(&url_from_env("AMQP_URL")?).await
    }

    /// Starts with an `amqp://` or `amqps://` URL, or with one for each node of a cluster and commas
    /// between them.
    pub fn builder(url: &str) -> RabbitMqBuilder {
        RabbitMqBuilder {
            url: url.to_owned(),
            exchange: "sendoff".to_owned(),
            routes: None,
            queues: None,
            format: Format::default(),
            ca_file: None,
            timeout: Duration::from_secs(10),
            metrics: Metrics::default(),
        }
    }

    pub(crate) fn route(&self, topic: &str) -> Route {
        let own = self.0.routes.as_ref().and_then(|routes| routes(topic));
        own.unwrap_or_else(|| Route::topic(&self.0.exchange))
    }

    async fn prepare(&self) -> Result<(), Error> {
        // With routes of the user's own, ours may be neither needed nor allowed.
        let (exchange, _) = Route::topic(&self.0.exchange).resolve("")?;
        self.0.sender.prepare(self.0.routes.is_none().then_some(&exchange)).await
    }

    pub(crate) fn check(&self, link: &Link) -> Check {
        if link.is_blocked() {
            let problem = "the broker is blocked by a memory or disk alarm".to_owned();
            return Check::new("rabbitmq_ready", Condition::Degraded, Some(problem));
        }
        link.reachable.check("rabbitmq_ready", None)
    }
}

impl RabbitMqBuilder {
    /// The exchange, whose name also begins each queue's. Default: `sendoff`.
    pub fn exchange(mut self, name: impl Into<String>) -> Self {
        self.exchange = name.into();
        self
    }

    /// Sends topics elsewhere. `route` is given a topic, or a subscription's pattern, and returns
    /// `None` for the default. Relays and consumers need the same.
    pub fn routes(mut self, route: impl Fn(&str) -> Option<Route> + Send + Sync + 'static) -> Self {
        self.routes = Some(Arc::new(route));
        self
    }

    /// Takes topics from other queues. `queue` is given a group and a topic, and returns `None` for
    /// the group's own queue.
    pub fn queues(
        mut self,
        queue: impl Fn(&str, &str) -> Option<Queue> + Send + Sync + 'static,
    ) -> Self {
        self.queues = Some(Arc::new(queue));
        self
    }

    /// What published messages look like. Default: the envelope.
    pub fn format(mut self, format: Format) -> Self {
        self.format = format;
        self
    }

    /// Authorities to trust for `amqps://` beside the system's, in a PEM file.
    pub fn ca_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(file.into());
        self
    }

    /// The deadline of each call, including the confirms of a batch. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets where measurements go.
    pub fn metrics(mut self, metrics: Metrics) -> Self {
        self.metrics = metrics;
        self
    }

    /// Checks that the broker can be reached and accepts the login, and declares the exchange.
    pub async fn connect(self) -> Result<RabbitMq, Error> {
        let broker = self.connect_lazily()?;
        broker.prepare().await.map(|()| broker)
    }

    /// Like [`connect`](Self::connect), but a broker that cannot be reached is only logged, so that a
    /// service with a relay can start during an outage. A malformed URL or a refused login still fails.
    pub async fn connect_or_wait(self) -> Result<RabbitMq, Error> {
        let broker = self.connect_lazily()?;
        tolerate_outage(broker.prepare().await).map(|()| broker)
    }

    /// Checks only the settings. It connects when it is first used.
    pub fn connect_lazily(self) -> Result<RabbitMq, Error> {
        check_duration("timeout", self.timeout, Duration::from_millis(10))?;
        check_setting_name("exchange", &self.exchange)?;
        let link = |purpose| Link::new(&self.url, self.ca_file.as_deref(), purpose, self.timeout);
        Ok(RabbitMq(Arc::new(Shared {
            sender: Sender::new(link("sendoff publisher")?),
            receiver: link("sendoff consumer")?,
            exchange: self.exchange,
            routes: self.routes,
            queues: self.queues,
            format: self.format,
            metrics: self.metrics,
            refused_size: Mutex::default(),
        })))
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq")
            .field("server", &self.0.receiver.server)
            .field("exchange", &self.0.exchange)
            .finish()
    }
}
