use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_consumer::{Claim, Claimer, Ticket};
use sendoff_outbox::{Error, internal::lock};
use tokio::time::Instant;

/// Keeps claims in this process. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct MemoryClaimer(Arc<Mutex<HashMap<String, Standing>>>);

#[derive(Debug)]
enum Standing {
    Leased { owner: String, until: Instant, abandoned: u32 },
    Done { until: Instant },
}

impl MemoryClaimer {
    /// A claimer that knows of no entry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the entry's standing if the ticket holds its lease.
    fn as_holder(
        &self,
        ticket: &Ticket,
        next: impl FnOnce(u32) -> Option<Standing>,
    ) -> Result<bool, Error> {
        let mut claims = lock(&self.0);
        let abandoned = match claims.get(&ticket.key) {
            Some(Standing::Leased { owner, abandoned, .. }) if *owner == ticket.owner => *abandoned,
            _ => return Ok(false),
        };
        match next(abandoned) {
            Some(standing) => claims.insert(ticket.key.clone(), standing),
            None => claims.remove(&ticket.key),
        };
        Ok(true)
    }
}

fn leased(ticket: &Ticket, lease: Duration, abandoned: u32) -> Standing {
    Standing::Leased { owner: ticket.owner.clone(), until: Instant::now() + lease, abandoned }
}

#[async_trait]
impl Claimer for MemoryClaimer {
    async fn claim(
        &self,
        ticket: &Ticket,
        lease: Duration,
        tolerated: u32,
    ) -> Result<Claim, Error> {
        let (mut claims, now) = (lock(&self.0), Instant::now());
        // Sweeping only when the map is about to grow keeps the cost per claim constant.
        if claims.len() == claims.capacity() {
            claims.retain(
                |_, standing| !matches!(standing, Standing::Done { until } if *until <= now),
            );
            let live = claims.len();
            claims.reserve(live);
        }
        let abandoned = match claims.get(&ticket.key) {
            Some(Standing::Done { until }) if *until > now => return Ok(Claim::Done),
            Some(Standing::Leased { owner, abandoned, .. }) if *owner == ticket.owner => *abandoned,
            Some(Standing::Leased { until, .. }) if *until > now => return Ok(Claim::Busy),
            Some(Standing::Leased { abandoned, .. }) if *abandoned >= tolerated => {
                return Ok(Claim::Abandoned(abandoned + 1));
            }
            Some(Standing::Leased { abandoned, .. }) => abandoned + 1,
            Some(Standing::Done { .. }) | None => 0,
        };
        claims.insert(ticket.key.clone(), leased(ticket, lease, abandoned));
        Ok(Claim::Acquired)
    }

    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        self.as_holder(ticket, |abandoned| Some(leased(ticket, lease, abandoned)))
    }

    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        lock(&self.0)
            .entry(ticket.key.clone())
            .or_insert_with(|| leased(ticket, Duration::ZERO, 0));
        self.as_holder(ticket, |_| Some(Standing::Done { until: Instant::now() + remember }))
    }

    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        self.as_holder(ticket, |_| None)
    }

    fn is_durable(&self) -> bool {
        false
    }
}
