use std::{collections::HashMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use sendoff_outbox::{
    Error, Format,
    internal::{check_duration, ensure, tolerate_outage, url_from_env},
};

use crate::link::Link;

type Routes = Box<dyn Fn(&str) -> Option<Route> + Send + Sync>;

/// A NATS server or cluster with JetStream, for relays and consumers alike. Cheap to clone, and
/// reconnects by itself.
///
/// By default, an entry goes to the subject `sendoff.<topic>`, with the envelope as the body.
#[derive(Clone)]
pub struct Nats(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) link: Link,
    pub(crate) settings: Settings,
}

pub(crate) struct Settings {
    pub(crate) prefix: String,
    routes: Option<Routes>,
    pub(crate) format: Format,
    pub(crate) existing_stream: Option<String>,
    pub(crate) existing_consumers: HashMap<String, String>,
    pub(crate) replicas: Option<usize>,
    pub(crate) ack_wait: Duration,
}

/// The subject of a topic.
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(crate) subject: String,
    pub(crate) format: Option<Format>,
}

impl Route {
    /// To this whole subject, without the prefix.
    pub fn subject(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), format: None }
    }

    /// The format of the topic's messages. Default: the broker's.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }
}

/// Builds a [`Nats`].
#[must_use]
pub struct NatsBuilder {
    url: String,
    ca_file: Option<PathBuf>,
    timeout: Duration,
    settings: Settings,
}

impl Nats {
    /// Connects with the default settings.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Connects to `NATS_URL` with the default settings.
    pub async fn from_env() -> Result<Self, Error> {
        Self::connect(&url_from_env("NATS_URL")?).await
    }

    /// Starts with a `nats://` or `tls://` URL, or several with commas between them.
    pub fn builder(url: &str) -> NatsBuilder {
        let settings = Settings {
            prefix: "sendoff".to_owned(),
            routes: None,
            format: Format::default(),
            existing_stream: None,
            existing_consumers: HashMap::new(),
            replicas: None,
            ack_wait: Duration::from_secs(15),
        };
        NatsBuilder {
            url: url.to_owned(),
            ca_file: None,
            timeout: Duration::from_secs(10),
            settings,
        }
    }

    pub(crate) fn route(&self, topic: &str) -> Route {
        let Settings { prefix, routes, .. } = &self.0.settings;
        let own = routes.as_ref().and_then(|routes| routes(topic));
        own.unwrap_or_else(|| Route::subject([prefix, ".", topic].concat()))
    }
}

impl NatsBuilder {
    /// The stream's name, which also begins each subject and the other streams' names.
    /// Default: `sendoff`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// Sends topics elsewhere. `route` is given a topic, or a subscription's pattern, and returns
    /// `None` for the default. Relays and consumers need the same.
    pub fn routes(mut self, route: impl Fn(&str) -> Option<Route> + Send + Sync + 'static) -> Self {
        self.settings.routes = Some(Box::new(route));
        self
    }

    /// Has groups read a stream of yours, which is neither created nor changed.
    pub fn existing_stream(mut self, name: impl Into<String>) -> Self {
        self.settings.existing_stream = Some(name.into());
        self
    }

    /// Has a group use a durable pull consumer of yours, which is neither created nor changed.
    pub fn existing_consumer(mut self, group: impl Into<String>, name: impl Into<String>) -> Self {
        self.settings.existing_consumers.insert(group.into(), name.into());
        self
    }

    /// What published messages look like. Default: the envelope.
    pub fn format(mut self, format: Format) -> Self {
        self.settings.format = format;
        self
    }

    /// How many servers hold each stream that is created. Default: 3 in a cluster, and otherwise 1.
    pub fn replicas(mut self, servers: usize) -> Self {
        self.settings.replicas = Some(servers);
        self
    }

    /// How long a crashed consumer keeps its messages waiting. Default: 15 s.
    pub fn ack_wait(mut self, wait: Duration) -> Self {
        self.settings.ack_wait = wait;
        self
    }

    /// The authorities to trust, in a PEM file, which also requires TLS. Default: the system's.
    pub fn ca_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(file.into());
        self
    }

    /// The deadline of each call, including the acks of a batch. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Checks that the server can be reached and accepts the login.
    pub async fn connect(self) -> Result<Nats, Error> {
        let broker = self.connect_lazily()?;
        broker.0.link.prepare().await.map(|()| broker)
    }

    /// Like [`connect`](Self::connect), but a server that cannot be reached is only logged, so that a
    /// service with a relay can start during an outage. A malformed URL or a refused login still fails.
    pub async fn connect_or_wait(self) -> Result<Nats, Error> {
        let broker = self.connect_lazily()?;
        tolerate_outage(broker.0.link.prepare().await).map(|()| broker)
    }

    /// Checks only the settings. It connects when it is first used.
    pub fn connect_lazily(self) -> Result<Nats, Error> {
        let Settings { prefix, existing_stream, existing_consumers, replicas, ack_wait, .. } =
            &self.settings;
        let is_name = |name: &String| {
            (1..=200).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_graphic() && !b".*>/\\$".contains(&byte))
        };
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        ensure(
            is_name(prefix) && prefix.bytes().all(is_plain),
            "the prefix must be 1 to 200 of A-Z, a-z, 0-9, _ and -",
        )?;
        ensure(
            existing_stream.iter().chain(existing_consumers.values()).all(is_name),
            "a stream's or consumer's name must hold no space, dot, slash or wildcard",
        )?;
        ensure(replicas.is_none_or(|it| (1..=5).contains(&it)), "`replicas` must be from 1 to 5")?;
        check_duration("ack_wait", *ack_wait, Duration::from_millis(200))?;
        check_duration("timeout", self.timeout, Duration::from_millis(10))?;
        let link = Link::new(&self.url, self.ca_file.as_deref(), self.timeout)?;
        Ok(Nats(Arc::new(Shared { link, settings: self.settings })))
    }
}

impl fmt::Debug for Nats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nats")
            .field("server", &self.0.link.server)
            .field("prefix", &self.0.settings.prefix)
            .finish()
    }
}
