use std::time::Duration;

use async_trait::async_trait;
use sendoff_outbox::{
    Batch, Entry, Error, Head, Journal, Lease, Position, ReadLimit, Record, Start, Wakeups,
};
use tokio::time::Instant;

use crate::{MemoryStore, relay_store::Aside, store::State};

#[derive(Default)]
pub(crate) struct Follower {
    is_projection: bool,
    epoch: u64,
    /// The owner, and when its lease ends.
    pub(crate) lease: Option<(String, Instant)>,
    pub(crate) position: Position,
    pub(crate) claimed: Position,
    pub(crate) aside: Aside,
}

impl Follower {
    pub(crate) fn projection_at(position: Position) -> Self {
        Self { is_projection: true, position, ..Self::default() }
    }

    pub(crate) fn live_owner(&self) -> Option<&str> {
        self.lease
            .as_ref()
            .filter(|(_, until)| *until > Instant::now())
            .map(|(owner, _)| owner.as_str())
    }
}

impl State {
    pub(crate) fn follower(&self, name: &str) -> Result<&Follower, Error> {
        self.followers.get(name).ok_or_else(|| unregistered(name))
    }

    pub(crate) fn follower_mut(&mut self, name: &str) -> Result<&mut Follower, Error> {
        self.followers.get_mut(name).ok_or_else(|| unregistered(name))
    }

    /// Checks the epoch and renews the lease.
    pub(crate) fn fenced(&mut self, lease: &Lease) -> Result<&mut Follower, Error> {
        let follower = self.follower_mut(&lease.follower)?;
        match &mut follower.lease {
            Some((_, until)) if follower.epoch == lease.epoch => {
                *until = Instant::now() + lease.ttl
            }
            _ => return Err(Error::LeaseLost),
        }
        Ok(follower)
    }

    pub(crate) fn read(
        &self,
        after: Position,
        until: Position,
        limit: ReadLimit,
        wanted: impl Fn(Position, &Entry) -> bool,
    ) -> Batch {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for (&position, (entry, _)) in
            self.entries.range(after + 1..).take_while(|(at, _)| **at <= until)
        {
            if wanted(position, entry) {
                bytes += entry.size();
                records.push(Record { position, entry: Ok(entry.clone()) });
                if records.len() >= limit.entries || bytes >= limit.bytes {
                    return Batch { records, through: position };
                }
            }
        }
        Batch { records, through: after.max(until) }
    }
}

fn unregistered(name: &str) -> Error {
    Error::Config(format!("the follower `{name}` is not registered"))
}

#[async_trait]
impl Journal for MemoryStore {
    async fn register(&self, follower: &str, start: Option<Start>) -> Result<(), Error> {
        let mut state = self.state();
        if state.followers.contains_key(follower) {
            return Ok(());
        }
        if start.is_none()
            && state.followers.values().any(|other| !other.is_projection)
            && !state.entries.is_empty()
        {
            return Err(Error::StartRequired(follower.to_owned()));
        }
        let position = if start == Some(Start::Now) { state.head } else { 0 };
        state.followers.insert(
            follower.to_owned(),
            Follower { position, claimed: position, ..Follower::default() },
        );
        Ok(())
    }

    async fn acquire(
        &self,
        name: &str,
        owner: &str,
        ttl: Duration,
    ) -> Result<Option<Lease>, Error> {
        let mut state = self.state();
        let follower = state.follower_mut(name)?;
        if follower.live_owner().is_some_and(|holder| holder != owner) {
            return Ok(None);
        }
        follower.epoch += 1;
        follower.lease = Some((owner.to_owned(), Instant::now() + ttl));
        let (epoch, position) = (follower.epoch, follower.position);
        let reclaimed = follower.claimed.saturating_sub(position);
        if !follower.is_projection {
            follower.claimed = position;
        }
        Ok(Some(Lease { follower: name.to_owned(), epoch, ttl, position, reclaimed }))
    }

    async fn renew(&self, lease: &Lease) -> Result<(), Error> {
        self.state().fenced(lease).map(drop)
    }

    async fn release(&self, lease: &Lease) -> Result<(), Error> {
        if let Ok(follower) = self.state().fenced(lease) {
            follower.lease = None;
            self.wakeups.released();
        }
        Ok(())
    }

    async fn cut(&self) -> Result<Head, Error> {
        self.release_due();
        Ok(Head { position: self.state().head, more: false })
    }

    async fn read(&self, after: Position, limit: ReadLimit) -> Result<Batch, Error> {
        let state = self.state();
        Ok(state.read(after, state.head, limit, |_, _| true))
    }

    fn wakeups(&self) -> Wakeups {
        self.wakeups.clone()
    }

    fn is_durable(&self) -> bool {
        false
    }
}
