use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use lapin::types::ShortString;
use sendoff_outbox::{
    Check, Condition, Error, Metrics,
    internal::{check_duration, url_from_env},
};
use tokio::time::Instant;

use crate::{link::Link, sender::Sender, topology::short};

/// A RabbitMQ broker, for relays and consumers alike. Cheap to clone, and reconnects by itself.
///
/// Entries go to one durable topic exchange, with the topic as the routing key and the envelope as
/// the body.
#[derive(Clone)]
pub struct RabbitMq(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) exchange: ShortString,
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

    /// Starts with an `amqp://` URL.
    pub fn builder(url: &str) -> RabbitMqBuilder {
        RabbitMqBuilder {
            url: url.to_owned(),
            exchange: "sendoff".to_owned(),
            timeout: Duration::from_secs(10),
            metrics: Metrics::default(),
        }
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
        let broker = self.build()?;
        broker.0.sender.prepare().await.map(|()| broker)
    }

    /// Like [`connect`](Self::connect), but a broker that cannot be reached is only logged, so that a
    /// service with a relay can start during an outage. A malformed URL or a refused login still fails.
    pub async fn connect_or_wait(self) -> Result<RabbitMq, Error> {
        let broker = self.build()?;
        match broker.0.sender.prepare().await {
            Err(error @ Error::Unreachable { .. }) => {
                tracing::warn!(%error, "starting without the broker; check the URL if this lasts");
            }
            result => result?,
        }
        Ok(broker)
    }

    fn build(self) -> Result<RabbitMq, Error> {
        check_duration("timeout", self.timeout, Duration::from_millis(10))?;
        let exchange = short("exchange", self.exchange)?;
        Ok(RabbitMq(Arc::new(Shared {
            sender: Sender::new(
                Link::new(&self.url, "sendoff publisher", self.timeout)?,
                exchange.clone(),
            ),
            receiver: Link::new(&self.url, "sendoff consumer", self.timeout)?,
            exchange,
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
