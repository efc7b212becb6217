//! The memory adapters, as one process sees them through its fate.

use std::time::Duration;

use sendoff::{
    Cause, DeadEntry, DeadLetter, Decision, Entry, Error, RawMessage, Start, Status,
    adapter::*,
    memory::{MemoryBroker, MemoryClaimer, MemoryStore},
};

use crate::{fate::Fate, ledger::key};

#[derive(Clone)]
pub(crate) struct Flaky<T>(pub(crate) T, pub(crate) Fate);

macro_rules! flaky {
    (impl $trait:ident for $inner:ty {
        $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)* own { $($own:tt)* }
    }) => {
        #[async_trait]
        impl $trait for Flaky<$inner> {
            $(async fn $name(&self, $($argument: $type),*) -> Result<$result, Error> {
                self.1.call(stringify!($name), $trait::$name(&self.0, $($argument),*)).await
            })*
            $($own)*
        }
    };
}

flaky!(impl Journal for MemoryStore {
    fn register(follower: &str, start: Option<Start>) -> ();
    fn acquire(follower: &str, owner: &str, ttl: Duration) -> Option<Lease>;
    fn renew(lease: &Lease) -> ();
    fn release(lease: &Lease) -> ();
    fn cut() -> Head;
    fn read(after: Position, limit: ReadLimit) -> Batch;
    own {
        fn wakeups(&self) -> Wakeups { self.0.wakeups() }
        fn is_durable(&self) -> bool { true }
    }
});

flaky!(impl RelayStore for MemoryStore {
    fn resume(lease: &Lease) -> Resumed;
    fn save(lease: &Lease, progress: &Progress) -> Vec<String>;
    fn due(relay: &str, cursor: DueCursor, skip: &[Position], limit: ReadLimit) -> Due;
    fn read_topic(relay: &str, topic: &str, after: Position, until: Position, limit: ReadLimit) -> Batch;
    fn status(relay: &str) -> Status;
    fn dead(relay: &str, limit: usize) -> Vec<DeadEntry>;
    fn retry(relay: &str, id: &str) -> bool;
    fn discard(relay: &str, id: &str) -> bool;
    fn prune(follower: &str, retention: Duration, after: Position) -> Pruned;
    own {}
});

flaky!(impl Claimer for MemoryClaimer {
    fn renew(ticket: &Ticket, lease: Duration) -> bool;
    fn release(ticket: &Ticket) -> bool;
    fn note(key: &str) -> Option<String>;
    fn set_note(key: &str, note: Option<&str>, keep: Option<Duration>) -> ();
    own {
        async fn claim(&self, ticket: &Ticket, lease: Duration, most: u32) -> Result<Claim, Error> {
            let claim = async {
                let claim = self.0.claim(ticket, lease, most).await?;
                (claim == Claim::Acquired).then(|| self.1.ledger.count("lease", &ticket.key));
                Ok(claim)
            };
            let claim = self.1.call("claim", claim).await?;
            if claim == Claim::Acquired {
                self.1.ledger.claimed(&self.1.name, &ticket.key);
            }
            Ok(claim)
        }

        async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
            let commit = async {
                let is_done = self.0.commit(ticket, remember).await?;
                is_done.then(|| self.1.ledger.remembered(&ticket.key));
                Ok(is_done)
            };
            self.1.call("commit", commit).await
        }

        fn is_durable(&self) -> bool { true }
    }
});

#[async_trait]
impl Publisher for Flaky<MemoryBroker> {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let (mut order, mut results) =
            (Vec::from_iter(0..entries.len()), vec![Ok(()); entries.len()]);
        fastrand::shuffle(&mut order);
        for index in order {
            let send = async {
                let result = self.0.publish(&entries[index..=index]).await.remove(0);
                let published = |entry| self.1.ledger.published(&entry);
                Ok(result.inspect(|()| unpacked(&entries[index]).into_iter().for_each(published)))
            };
            results[index] = self.1.call("publish", send).await.unwrap_or_else(|error| {
                let kinds =
                    [PublishError::Unavailable, PublishError::Refused, PublishError::Invalid];
                Err(kinds[fastrand::usize(..3)](error.to_string()))
            });
        }
        results
    }

    fn is_durable(&self) -> bool {
        true
    }
}

flaky!(impl Subscriber for MemoryBroker {
    fn setup(subscription: &Subscription) -> ();
    fn sift_dead_letters(group: &str, decide: &mut (dyn for<'a> FnMut(&'a DeadLetter) -> Decision + Send)) -> ();
    own {
        async fn subscribe(&self, to: &Subscription) -> Result<Box<dyn Deliveries>, Error> {
            let flow = self.1.call("subscribe", self.0.subscribe(to)).await?;
            Ok(Box::new(Flaky((flow, to.group.clone()), self.1.clone())))
        }

        fn key_order(&self) -> KeyOrder { self.0.key_order() }
        fn is_durable(&self) -> bool { true }
    }
});

/// With its group.
#[async_trait]
impl Deliveries for Flaky<(Box<dyn Deliveries>, String)> {
    async fn next(&mut self) -> Result<Delivery, Error> {
        let Self((flow, group), fate) = self;
        fate.hazard("next").await?;
        let delivery = flow.next().await?;
        let Content::Raw(message) = &delivery.content else { unreachable!("a broker sends bytes") };
        let acker = Flaky((delivery.acker, group.clone(), message.entry()?), fate.clone());
        Ok(Delivery { acker: Box::new(acker), ..delivery })
    }

    async fn stop_intake(&mut self) -> Result<(), Error> {
        self.1.call("stop_intake", self.0.0.stop_intake()).await
    }

    async fn close(self: Box<Self>) -> Result<(), Error> {
        self.1.call("close", self.0.0.close()).await
    }
}

/// With its group and its message.
#[async_trait]
impl Acker for Flaky<(Box<dyn Acker>, String, Entry)> {
    async fn ack(self: Box<Self>) -> Result<(), Error> {
        let (_, group, message) = &self.0;
        for entry in unpacked(message) {
            self.1.ledger.acknowledging(message.id(), &key(group, &entry));
        }
        self.1.call("ack", self.0.0.ack()).await
    }

    async fn requeue(self: Box<Self>) -> Result<(), Error> {
        self.1.call("requeue", self.0.0.requeue()).await
    }

    async fn delay(self: Box<Self>, wait: Duration, cause: &Cause) -> Result<(), Error> {
        self.1.call("delay", self.0.0.delay(wait, cause)).await
    }

    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        self.1.call("reject", self.0.0.reject(cause)).await
    }

    async fn set_aside(
        &self,
        part: RawMessage,
        wait: Option<Duration>,
        cause: &Cause,
    ) -> Result<(), Error> {
        let key = key(&self.0.1, &part.entry()?);
        self.1.call("set_aside", self.0.0.set_aside(part, wait, cause)).await?;
        self.1.ledger.set_aside(self.0.2.id(), key);
        Ok(())
    }
}

fn unpacked(entry: &Entry) -> Vec<Entry> {
    match pack::is_pack(entry).then(|| pack::open(entry)) {
        Some(parts) => parts.unwrap().iter().map(|part| part.entry().unwrap()).collect(),
        None => vec![entry.clone()],
    }
}
