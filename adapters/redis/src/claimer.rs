use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_consumer::{Claim, Claimer, Hazard, Ticket, internal::Steps};
use sendoff_outbox::{
    Check, Error,
    internal::{Probe, check_duration, check_setting_name, url_from_env},
};

use crate::{link::Link, runner::Runner};

/// Keeps claims in Redis, one key for each group and entry. Cheap to clone.
///
/// Concurrent calls share round trips. It reconnects by itself.
#[derive(Clone)]
pub struct RedisClaimer {
    steps: Steps,
    namespace: Arc<str>,
    link: Arc<Link>,
    reachable: Arc<Probe>,
}

/// Builds a [`RedisClaimer`].
#[must_use]
pub struct RedisClaimerBuilder {
    url: String,
    namespace: String,
    ca_file: Option<PathBuf>,
    timeout: Duration,
}

impl RedisClaimer {
    /// Connects with the default settings.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Connects to `REDIS_URL` with the default settings.
    pub async fn from_env() -> Result<Self, Error> {
        Self::connect(&url_from_env("REDIS_URL")?).await
    }

    /// Starts with a `redis://` or `rediss://` URL, of one server or of nodes of a cluster, with
    /// commas between hosts. For Sentinel, it is `redis+sentinel://:password@host,other/master`.
    pub fn builder(url: &str) -> RedisClaimerBuilder {
        RedisClaimerBuilder {
            url: url.to_owned(),
            namespace: "sendoff".to_owned(),
            ca_file: None,
            timeout: Duration::from_secs(3),
        }
    }
}

impl RedisClaimerBuilder {
    /// The prefix of every key, to keep apart applications whose groups share names.
    /// Default: `sendoff`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// The authorities to trust for `rediss://`, in a PEM file. Default: the system's.
    pub fn ca_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(file.into());
        self
    }

    /// The deadline for connecting, and for each answer. Default: 3 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Checks that the server can be reached and accepts the login.
    pub async fn connect(self) -> Result<RedisClaimer, Error> {
        check_setting_name("namespace", &self.namespace)?;
        check_duration("timeout", self.timeout, Duration::from_millis(10))?;
        let link = Link::new(&self.url, self.ca_file.as_deref(), self.timeout)?;
        let connection = link.connect().await.map_err(|error| link.error(error))?;
        let reachable = Arc::<Probe>::default();
        let steps =
            Steps::start(Runner::new(link.clone(), connection, &self.namespace, reachable.clone()));
        Ok(RedisClaimer { steps, namespace: self.namespace.into(), link: link.into(), reachable })
    }
}

#[async_trait]
impl Claimer for RedisClaimer {
    async fn claim(
        &self,
        ticket: &Ticket,
        lease: Duration,
        tolerated: u32,
    ) -> Result<Claim, Error> {
        self.steps.claim(ticket, lease, tolerated).await
    }

    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        self.steps.as_holder("renew", ticket, Some(lease)).await
    }

    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        self.steps.as_holder("commit", ticket, Some(remember)).await
    }

    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        self.steps.as_holder("release", ticket, None).await
    }

    async fn note(&self, key: &str) -> Result<Option<String>, Error> {
        self.steps.note(key).await
    }

    async fn set_note(
        &self,
        key: &str,
        note: Option<&str>,
        keep: Option<Duration>,
    ) -> Result<(), Error> {
        self.steps.set_note(key, note, keep).await
    }

    async fn hazards(&self) -> Result<Vec<Hazard>, Error> {
        self.link.hazards().await.map_err(|error| self.link.error(error))
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn health(&self) -> Option<Check> {
        Some(self.reachable.check("redis_ready", None))
    }
}

impl fmt::Debug for RedisClaimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisClaimer")
            .field("server", &self.link.server)
            .field("namespace", &self.namespace)
            .finish()
    }
}
