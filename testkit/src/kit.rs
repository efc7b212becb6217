use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_consumer::{Consumer, ConsumerBuilder, DeadLetter};
use sendoff_memory::{MemoryBroker, MemoryClaimer, MemoryStore, MemoryTransaction};
use sendoff_outbox::{
    DurabilityMode::Demo, Entry, Error, Event, Journal, Outbox, PublishError, Publisher,
    internal::lock,
};
use sendoff_relay::Relay;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

type Builder = ConsumerBuilder<MemoryClaimer>;
type Wiring = Box<dyn FnOnce(Builder) -> Builder + Send>;

/// The real relay and consumers, on memory. Nothing is delivered before [`drain`](Self::drain), and
/// no retry waits. Its methods panic where sendoff would return an error.
#[must_use]
pub struct TestKit {
    store: MemoryStore,
    outbox: Outbox,
    wire: Wire,
    claimer: MemoryClaimer,
    unbuilt: Mutex<Vec<(String, Wiring)>>,
    running: Mutex<Vec<AbortOnDropHandle<Result<(), Error>>>>,
}

/// Publishes to the groups that there are, even if none wants a topic.
#[derive(Clone)]
struct Wire {
    broker: MemoryBroker,
    copies: usize,
    sent: Arc<watch::Sender<u64>>,
}

impl Default for TestKit {
    fn default() -> Self {
        let store = MemoryStore::new();
        Self {
            outbox: Outbox::builder(Demo, &store).build().expect("demo mode takes any store"),
            store,
            wire: Wire { broker: MemoryBroker::new(), copies: 1, sent: Arc::default() },
            claimer: MemoryClaimer::new(),
            unbuilt: Mutex::default(),
            running: Mutex::default(),
        }
    }
}

impl TestKit {
    /// A kit with no consumers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a group, to which `wire` adds handlers.
    pub fn consumer(
        self,
        group: &str,
        wire: impl FnOnce(Builder) -> Builder + Send + 'static,
    ) -> Self {
        lock(&self.unbuilt).push((group.to_owned(), Box::new(wire)));
        self
    }

    /// Delivers every entry twice, as after a relay's crash. Claims stop the second copy.
    pub fn duplicate_deliveries(mut self) -> Self {
        self.wire.copies = 2;
        self
    }

    /// Runs every handler twice on each entry, as after a crash between its effect and its claim's
    /// commit. That shows whether it is idempotent.
    pub fn repeat_handlers(self) -> Self {
        Self { claimer: MemoryClaimer::forgetful(), ..self.duplicate_deliveries() }
    }

    /// The outbox to give to the code under test.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// The journal, for handlers that begin transactions, and for projections.
    pub fn store(&self) -> &MemoryStore {
        &self.store
    }

    /// Begins a transaction. Unless it commits, nothing in it is emitted.
    pub fn begin(&self) -> MemoryTransaction {
        self.store.begin()
    }

    /// The committed events of this type and version, in order, except those that are not due yet.
    pub fn emitted<E: Event + DeserializeOwned>(&self) -> Vec<E> {
        decode(self.store.entries())
    }

    /// The committed events of this type and version that are not due yet.
    pub fn scheduled<E: Event + DeserializeOwned>(&self) -> Vec<E> {
        decode(self.store.scheduled())
    }

    /// Every group's dead letters.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.wire.broker.dead_letters()
    }

    /// Brings scheduled entries, and the end of claims' memory, this much nearer.
    pub fn advance(&self, time: Duration) {
        self.store.advance(time);
        self.claimer.advance(time);
    }

    /// Relays, delivers and retries until every entry is handled or dead, with those that handlers emit.
    pub async fn drain(&self) {
        let unbuilt = std::mem::take(&mut *lock(&self.unbuilt));
        for (group, wire) in unbuilt {
            let builder = wire(Consumer::builder(group, &self.wire.broker, self.claimer.clone()));
            let consumer = builder.durability(Demo).without_waits().build().await;
            let run = tokio::spawn(consumer.expect("the consumer must be valid").run());
            lock(&self.running).push(AbortOnDropHandle::new(run));
        }
        let relay = Relay::builder(&self.store, &self.wire).durability(Demo).retention(None);
        let relay = relay.build().await.expect("the relay's settings are valid");
        relay.run_until(self.until_quiet()).await.expect("a relay on memory does not fail");
    }

    async fn until_quiet(&self) -> Result<(), Error> {
        loop {
            let head = self.store.cut_all().await?;
            // The kit itself keeps the sender alive.
            let _ = self.wire.sent.subscribe().wait_for(|sent| *sent >= head).await;
            self.wire.broker.until_idle().await;
            if self.store.cut_all().await? == head {
                return Ok(());
            }
        }
    }
}

fn decode<E: Event + DeserializeOwned>(entries: Vec<Entry>) -> Vec<E> {
    let of_type =
        entries.iter().filter(|it| (it.event_type(), it.version()) == (E::TYPE, E::VERSION));
    of_type.map(|entry| entry.decode().expect("the payload must fit its type")).collect()
}

#[async_trait]
impl Publisher for Wire {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        for _ in 0..self.copies {
            self.broker.publish(entries).await;
        }
        self.sent.send_modify(|sent| *sent += entries.len() as u64);
        vec![Ok(()); entries.len()]
    }

    fn is_durable(&self) -> bool {
        false
    }
}

impl fmt::Debug for TestKit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestKit").field("store", &self.store).finish_non_exhaustive()
    }
}
