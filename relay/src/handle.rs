use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

use sendoff_outbox::{Check, Condition::Degraded, Error, Health, Publisher, internal::lock};

use crate::{DeadEntry, Status, relay::Shared};

/// Watches and steers a [`Relay`](crate::Relay) from elsewhere. Cheap to clone.
#[derive(Clone)]
pub struct RelayHandle {
    pub(crate) relay: Arc<Shared>,
    pub(crate) publisher: Arc<dyn Publisher>,
}

impl RelayHandle {
    /// The relay's checks, without I/O. Standing by, a broker outage, a waiting topic and dead
    /// entries are degraded, never unready.
    pub fn health(&self) -> Health {
        let relay = &*self.relay;
        let budget = relay.policy.unhealthy_after;
        let mut checks = vec![
            relay.running.check("outbox_relay_running"),
            relay.follower.polls().check("outbox_relay_poll", budget),
            relay.follower.leases().check("outbox_relay_reclaim", budget),
            relay.saves.check("outbox_relay_save", budget),
            relay.prunes.check("outbox_relay_cleanup", budget),
        ];
        let standing_by = (!self.is_leading()).then(|| "standing by for the lease".to_owned());
        checks.push(Check::new("outbox_relay_lease", Degraded, standing_by));
        if self.is_leading() {
            let dead = relay.dead.load(Ordering::Relaxed);
            let dead = (dead > 0).then(|| format!("{dead} dead; retry or discard them"));
            checks.extend([
                relay.publishes.check("outbox_relay_publish", None),
                Check::new("outbox_relay_topics", Degraded, lock(&relay.obstacle).clone()),
                Check::new("outbox_relay_dead", Degraded, dead),
            ]);
        }
        checks.into_iter().chain(relay.store.health()).chain(self.publisher.health()).collect()
    }

    /// Whether this replica holds the lease.
    pub fn is_leading(&self) -> bool {
        self.relay.follower.is_leading()
    }

    /// Counts the entries by state, in the store. It works on any replica.
    pub async fn status(&self) -> Result<Status, Error> {
        self.relay.store.status(&self.relay.name).await
    }

    /// The first `limit` dead entries, each with its cause.
    pub async fn dead(&self, limit: usize) -> Result<Vec<DeadEntry>, Error> {
        self.relay.store.dead(&self.relay.name, limit).await
    }

    /// Gives a dead entry fresh attempts. Returns `false` if no dead entry has this id.
    pub async fn retry(&self, id: &str) -> Result<bool, Error> {
        self.relay
            .store
            .retry(&self.relay.name, id)
            .await
            .inspect(|_| self.relay.dead_changed.notify_one())
    }

    /// Gives a dead entry up for good, which lets later entries of its key go. Returns `false` if
    /// no dead entry has this id.
    pub async fn discard(&self, id: &str) -> Result<bool, Error> {
        self.relay
            .store
            .discard(&self.relay.name, id)
            .await
            .inspect(|_| self.relay.dead_changed.notify_one())
    }
}

impl fmt::Debug for RelayHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelayHandle").field("name", &self.relay.name).finish_non_exhaustive()
    }
}
