use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use sendoff_outbox::{
    Entry, Error, Health,
    internal::{Probe, Running},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::util::BoxCloneSyncService;

use crate::{
    Claimer, ConsumerBase, ConsumerBuilder, DeadLetter, DeliveryOutcome, Subscriber, Subscription,
    dispatch::Dispatcher, router::Router,
};

/// Runs a group's handlers on a broker's messages, behind a [`ConsumerBase`].
///
/// Replicas of one group share its messages; each group gets its own copy.
pub struct Consumer(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) base: ConsumerBase,
    pub(crate) service: BoxCloneSyncService<Entry, DeliveryOutcome, Infallible>,
    pub(crate) router: Arc<Router>,
    pub(crate) subscriber: Arc<dyn Subscriber>,
    pub(crate) subscription: Subscription,
    pub(crate) concurrency: usize,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) running: Running,
    pub(crate) intake: Probe,
}

impl Consumer {
    /// Starts a consumer for `group`, a safe id that names its queue and scopes its claims.
    pub fn builder(
        group: impl Into<String>,
        subscriber: &(impl Subscriber + Clone),
        claimer: impl Claimer,
    ) -> ConsumerBuilder {
        ConsumerBuilder::new(ConsumerBase::builder(group, claimer), Arc::new(subscriber.clone()))
    }

    /// For health and dead letters.
    pub fn handle(&self) -> ConsumerHandle {
        ConsumerHandle(self.0.clone())
    }

    /// Runs until dropped, reconnecting by itself.
    pub async fn run(self) -> Result<(), Error> {
        self.run_until(std::future::pending::<()>()).await
    }

    /// Runs until `signal`, then starts no more handlers and lets the running ones finish within
    /// the shutdown timeout. Every other message goes back to the group.
    pub async fn run_until(self, signal: impl Future) -> Result<(), Error> {
        let _running = self.0.running.begin();
        let (dispatcher, stop) = (Dispatcher::new(self.0.clone()), CancellationToken::new());
        // On a worker thread, where handing out tasks wakes no other thread.
        let mut task = AbortOnDropHandle::new(tokio::spawn(dispatcher.run_until(stop.clone())));
        let ended = tokio::select! {
            ended = &mut task => ended,
            () = async { drop(signal.await) } => {
                stop.cancel();
                task.await
            }
        };
        ended.map_err(|panic| Error::backend("the subscriber", panic))
    }
}

/// Watches a [`Consumer`] from elsewhere. Cheap to clone.
#[derive(Clone)]
pub struct ConsumerHandle(Arc<Shared>);

impl ConsumerHandle {
    /// The consumer's checks, without I/O. An outage of the broker or the claimer is degraded,
    /// never unready.
    pub fn health(&self) -> Health {
        let (consumer, claims) = (&*self.0, &*self.0.base.claim.0);
        let own = [
            consumer.running.check("outbox_consumer_running"),
            consumer.intake.check("outbox_consumer_intake", None),
            claims.failures.check("outbox_consumer_claims", None),
        ];
        own.into_iter().chain(consumer.subscriber.health()).chain(claims.claimer.health()).collect()
    }

    /// The group's first `limit` dead letters, each with its cause. They stay where they are.
    pub async fn dead_letters(&self, limit: usize) -> Result<Vec<DeadLetter>, Error> {
        self.0.subscriber.dead_letters(&self.0.subscription.group, limit).await
    }

    /// Sends the group's dead letters back to this group alone, and returns how many there were.
    pub async fn redrive(&self) -> Result<u64, Error> {
        self.0.subscriber.redrive(&self.0.subscription.group).await
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.0.subscription).finish()
    }
}

impl fmt::Debug for ConsumerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConsumerHandle").field(&self.0.subscription).finish()
    }
}
