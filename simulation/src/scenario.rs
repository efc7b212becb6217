//! One schedule: writes and faults for a while, then calm until everything has arrived.

use std::time::Duration;

use sendoff::{
    BoxError, Consumer, DurabilityMode, Entry, Error, OnDeadLetter, Outbox, Permanent, Relay,
    adapter::{RelayStore, Subscriber, Subscription},
    memory::{MemoryBroker, MemoryClaimer, MemoryStore},
};
use tokio::time::{Instant, sleep};

use crate::{
    adapters::Flaky,
    fate::{Fate, some_time},
    ledger::{GROUPS, Ledger, Summary, key},
};

const TOPICS: [&str; 2] = ["even", "odd"];
const PATIENCE: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone)]
struct World {
    store: MemoryStore,
    broker: MemoryBroker,
    claims: MemoryClaimer,
    ledger: Ledger,
}

pub(crate) async fn run(is_traced: bool) -> Result<Summary, String> {
    let (store, broker, claims) = <_>::default();
    let world = World { store, broker, claims, ledger: Ledger::new(is_traced) };
    world.play().await.map_err(|error| error.to_string())?;
    world.ledger.close(&world.broker.dead_letters())
}

impl World {
    async fn play(&self) -> Result<(), Error> {
        for group in GROUPS {
            self.broker.setup(&Subscription::new(group, TOPICS, 1)).await?;
        }
        self.ledger.set_fault_rate(0.2 * fastrand::f64().powi(2));
        for role in ["relay", GROUPS[0], GROUPS[1]] {
            for replica in ["a", "b"] {
                tokio::spawn(self.clone().keep_alive(role, replica));
            }
        }
        self.write().await?;
        sleep(some_time(30_000)).await;

        self.ledger.set_fault_rate(0.0);
        let calm = Instant::now();
        while self.ledger.outstanding(&self.broker.dead_letters()).is_some()
            && calm.elapsed() < PATIENCE
        {
            sleep(Duration::from_secs(2)).await;
            // As a person would.
            for dead in self.store.dead("default", 100).await.unwrap_or_default() {
                self.store.retry("default", &dead.id).await?;
            }
        }
        Ok(())
    }

    async fn write(&self) -> Result<(), Error> {
        let outbox = Outbox::builder(DurabilityMode::Demo, &self.store).build()?;
        let keys = fastrand::usize(1..6);
        for transaction in 0..fastrand::u8(3..12) {
            let entry = |n| {
                let key = fastrand::usize(..keys);
                let payload = if fastrand::u8(..20) == 0 { "\"poison\"" } else { "{}" };
                let entry = Entry::raw(TOPICS[key % 2], payload).id(format!("e{transaction}.{n}"));
                if key == 4 { entry } else { entry.key(key.to_string()) }.build()
            };
            let entries = (0..fastrand::u8(1..6)).map(entry).collect::<Result<Vec<_>, _>>()?;
            let mut tx = self.store.begin();
            outbox.emit_entries(&mut tx, &entries).await?;
            sleep(some_time(3000)).await;
            if fastrand::u8(..6) > 0 {
                self.ledger.committed(entries);
                tx.commit();
            }
        }
        Ok(())
    }

    /// Runs one process after another. Each may be stopped, or die at whatever it awaits.
    async fn keep_alive(self, role: &'static str, replica: &str) {
        for life in 0.. {
            let fate = Fate::new(&self.ledger, format!("{role}-{replica}{life}"));
            let accident = async || {
                while !self.ledger.strikes() {
                    sleep(some_time(10_000)).await;
                }
            };
            let mut process = Box::pin(async {
                match role {
                    "relay" => self.relay(&fate).await?.run_until(accident()).await,
                    group => self.consumer(group, &fate).await?.run_until(accident()).await,
                }
            });
            tokio::select! {
                _ = &mut process => {}
                () = fate.death() => {}
                () = accident() => {}
            }
            fate.die();
            drop(process);
            sleep(some_time(2000)).await;
        }
    }

    async fn relay(&self, fate: &Fate) -> Result<Relay, Error> {
        let store = Flaky(self.store.clone(), fate.clone());
        let relay = Relay::builder(&store, &Flaky(self.broker.clone(), fate.clone()));
        let relay = if fastrand::bool() { relay.packed(TOPICS[0]) } else { relay };
        relay
            .batch_size(fastrand::usize(1..12))
            .max_attempts(2)
            .retention(some_time(5000))
            .build()
            .await
    }

    async fn consumer(&self, group: &'static str, fate: &Fate) -> Result<Consumer, Error> {
        let broker = Flaky(self.broker.clone(), fate.clone());
        let consumer = Consumer::builder(group, &broker, Flaky(self.claims.clone(), fate.clone()));
        let mut consumer = consumer.concurrency(fastrand::usize(1..4));
        for topic in TOPICS {
            let fate = fate.clone();
            consumer = consumer.on_topic(topic, move |entry| handle(group, fate.clone(), entry));
        }
        if group == "ordered" { consumer.ordered(OnDeadLetter::Continue) } else { consumer }
            .build()
            .await
    }
}

async fn handle(group: &str, fate: Fate, entry: Entry) -> Result<(), BoxError> {
    fate.ledger.count("call", &key(group, &entry));
    fate.hazard("handle").await?;
    if entry.payload() != b"{}" {
        Err("it is poison").permanent()?;
    }
    fate.ledger.handled(&fate.name, &key(group, &entry));
    Ok(())
}
