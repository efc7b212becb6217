use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_consumer::{Claim, Claimer, Ticket};
use sendoff_outbox::{
    Check, Error,
    internal::{Probe, check_duration, check_setting_name, url_from_env},
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    batcher::{Action, Batcher, QUEUE, Step},
    link::Link,
};

// The script's answers.
const REFUSED: u32 = 0;
const OK: u32 = 1;
const DONE: u32 = 2;
const ABANDONED: u32 = 3;

/// Keeps claims in Redis, one key for each group and entry. Cheap to clone.
///
/// Concurrent calls share round trips. It reconnects by itself.
#[derive(Clone)]
pub struct RedisClaimer {
    steps: mpsc::Sender<Step>,
    namespace: Arc<str>,
    link: Arc<Link>,
    reachable: Arc<Probe>,
}

/// Builds a [`RedisClaimer`].
#[must_use]
pub struct RedisClaimerBuilder {
    url: String,
    namespace: String,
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

    /// Starts with a `redis://` URL.
    pub fn builder(url: &str) -> RedisClaimerBuilder {
        RedisClaimerBuilder {
            url: url.to_owned(),
            namespace: "sendoff".to_owned(),
            timeout: Duration::from_secs(3),
        }
    }

    async fn step(
        &self,
        name: &'static str,
        ticket: &Ticket,
        duration: Duration,
        tolerated: u32,
    ) -> Result<u32, Error> {
        let (answer, answered) = oneshot::channel();
        // Redis refuses an expiry of 0.
        let millis = duration.as_millis().try_into().unwrap_or(u64::MAX).max(1);
        let (key, owner) = ([&self.namespace, ":", &ticket.key].concat(), ticket.owner.clone());
        let step = Step { action: Action { name, millis, tolerated }, key, owner, answer };
        let ended =
            || Error::backend(&self.link.server, "the runtime it was connected on has shut down");
        self.steps.send(step).await.map_err(|_| ended())?;
        answered.await.map_err(|_| ended())?.map_err(|error| self.link.error(error))
    }
}

impl RedisClaimerBuilder {
    /// The prefix of every key, to keep apart applications whose groups share names.
    /// Default: `sendoff`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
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
        let link = Arc::new(Link::new(&self.url, self.timeout)?);
        let connection = Some(link.connect_and_inspect().await?);
        let (reachable, (steps, queue)) = (Arc::<Probe>::default(), mpsc::channel(QUEUE));
        tokio::spawn(
            Batcher { link: link.clone(), connection, reachable: reachable.clone() }.run(queue),
        );
        Ok(RedisClaimer { steps, namespace: self.namespace.into(), link, reachable })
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
        Ok(match self.step("claim", ticket, lease, tolerated).await? {
            REFUSED => Claim::Busy,
            OK => Claim::Acquired,
            DONE => Claim::Done,
            answer => Claim::Abandoned(answer - ABANDONED),
        })
    }

    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        Ok(self.step("renew", ticket, lease, 0).await? == OK)
    }

    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        Ok(self.step("commit", ticket, remember, 0).await? == OK)
    }

    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        Ok(self.step("release", ticket, Duration::ZERO, 0).await? == OK)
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
