use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_consumer::{Claim, Claimer, Ticket};
use sendoff_outbox::{Error, internal::lock};
use tokio::time::Instant;

use crate::clock::Clock;

/// Keeps claims in this process. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct MemoryClaimer {
    claims: Arc<Mutex<HashMap<String, Standing>>>,
    notes: Arc<Mutex<HashMap<String, Note>>>,
    clock: Clock,
    is_forgetful: bool,
}

/// With the time at which it goes.
type Note = (String, Option<Instant>);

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

    /// One that remembers no success, so that every duplicate runs.
    pub fn forgetful() -> Self {
        Self { is_forgetful: true, ..Self::default() }
    }

    /// Ages every claim by `time`.
    pub fn advance(&self, time: Duration) {
        self.clock.advance(time);
    }

    /// Replaces the entry's standing if the ticket holds its lease.
    fn as_holder(
        &self,
        ticket: &Ticket,
        next: impl FnOnce(u32) -> Option<Standing>,
    ) -> Result<bool, Error> {
        let mut claims = lock(&self.claims);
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

    fn leased(&self, ticket: &Ticket, lease: Duration, abandoned: u32) -> Standing {
        Standing::Leased { owner: ticket.owner.clone(), until: self.clock.now() + lease, abandoned }
    }
}

#[async_trait]
impl Claimer for MemoryClaimer {
    async fn claim(
        &self,
        ticket: &Ticket,
        lease: Duration,
        tolerated: u32,
    ) -> Result<Claim, Error> {
        let (mut claims, now) = (lock(&self.claims), self.clock.now());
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
        claims.insert(ticket.key.clone(), self.leased(ticket, lease, abandoned));
        Ok(Claim::Acquired)
    }

    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        self.as_holder(ticket, |abandoned| Some(self.leased(ticket, lease, abandoned)))
    }

    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        lock(&self.claims)
            .entry(ticket.key.clone())
            .or_insert_with(|| self.leased(ticket, Duration::ZERO, 0));
        self.as_holder(ticket, |_| {
            (!self.is_forgetful).then(|| Standing::Done { until: self.clock.now() + remember })
        })
    }

    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        self.as_holder(ticket, |_| None)
    }

    async fn note(&self, key: &str) -> Result<Option<String>, Error> {
        let note = lock(&self.notes).get(key).cloned();
        Ok(note.filter(|(_, until)| until.is_none_or(|it| it > self.clock.now())).map(|it| it.0))
    }

    async fn set_note(
        &self,
        key: &str,
        note: Option<&str>,
        keep: Option<Duration>,
    ) -> Result<(), Error> {
        let (mut notes, until) = (lock(&self.notes), keep.map(|keep| self.clock.now() + keep));
        match note {
            Some(note) => notes.insert(key.to_owned(), (note.to_owned(), until)),
            None => notes.remove(key),
        };
        Ok(())
    }

    fn is_durable(&self) -> bool {
        false
    }
}
