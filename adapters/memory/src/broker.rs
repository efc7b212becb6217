use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use async_trait::async_trait;
use sendoff_consumer::{Acker, Cause, DeadLetter, Deliveries, Delivery, Subscriber, Subscription};
use sendoff_outbox::{Entry, Error, PublishError, Publisher, internal::lock};
use tokio::sync::watch;

/// A broker in this process, with a queue and dead letters for each group. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryBroker(Arc<Shared>);

#[derive(Default)]
struct Shared {
    groups: Mutex<HashMap<String, Group>>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Group {
    topics: HashSet<String>,
    queue: VecDeque<Message>,
    dead_letters: Vec<DeadLetter>,
    /// By subscription, then by tag.
    unsettled: HashMap<u64, BTreeMap<u64, Message>>,
    last_number: u64,
}

#[derive(Clone)]
struct Message {
    body: Arc<Vec<u8>>,
    topic: String,
    redeliveries: u32,
}

impl Group {
    fn requeue(&mut self, message: Message) {
        self.queue.push_front(Message {
            redeliveries: message.redeliveries.saturating_add(1),
            ..message
        });
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl MemoryBroker {
    /// A broker with no groups.
    pub fn new() -> Self {
        Self::default()
    }

    fn change<T>(&self, group: &str, change: impl FnOnce(&mut Group) -> T) -> T {
        let result = change(lock(&self.0.groups).entry(group.to_owned()).or_default());
        self.0.changed.send_replace(());
        result
    }
}

impl fmt::Debug for MemoryBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBroker").finish_non_exhaustive()
    }
}

#[async_trait]
impl Publisher for MemoryBroker {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let mut groups = lock(&self.0.groups);
        let route = |entry: &Entry| {
            let message = Message {
                body: Arc::new(entry.to_envelope()),
                topic: entry.topic().to_owned(),
                redeliveries: 0,
            };
            let mut result = Err(PublishError::Unroutable);
            for group in groups.values_mut().filter(|group| group.topics.contains(entry.topic())) {
                group.queue.push_back(message.clone());
                result = Ok(());
            }
            result
        };
        let results = entries.iter().map(route).collect();
        self.0.changed.send_replace(());
        results
    }

    fn is_durable(&self) -> bool {
        false
    }
}

#[async_trait]
impl Subscriber for MemoryBroker {
    async fn setup(&self, subscription: &Subscription) -> Result<(), Error> {
        self.change(&subscription.group, |group| {
            group.topics.extend(subscription.topics.iter().cloned())
        });
        Ok(())
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<Box<dyn Deliveries>, Error> {
        self.setup(subscription).await?;
        let number = self.change(&subscription.group, Group::next_number);
        let origin = Origin { broker: self.clone(), group: subscription.group.clone(), number };
        Ok(Box::new(Flow { origin, prefetch: subscription.prefetch.into() }))
    }

    async fn dead_letters(&self, group: &str, limit: usize) -> Result<Vec<DeadLetter>, Error> {
        Ok(self.change(group, |group| group.dead_letters.iter().take(limit).cloned().collect()))
    }

    async fn redrive(&self, group: &str) -> Result<u64, Error> {
        Ok(self.change(group, |group| {
            let count = group.dead_letters.len() as u64;
            let revive = |dead: DeadLetter| Message {
                body: Arc::new(dead.body),
                topic: dead.topic,
                redeliveries: 0,
            };
            group.queue.extend(group.dead_letters.drain(..).map(revive));
            count
        }))
    }

    fn is_durable(&self) -> bool {
        false
    }
}

#[derive(Clone)]
struct Origin {
    broker: MemoryBroker,
    group: String,
    number: u64,
}

struct Flow {
    origin: Origin,
    prefetch: usize,
}

impl Flow {
    fn take(&self) -> Option<Delivery> {
        let mut groups = lock(&self.origin.broker.0.groups);
        let group = groups.get_mut(&self.origin.group)?;
        let tag = group.next_number();
        let unsettled = group.unsettled.entry(self.origin.number).or_default();
        let message = group.queue.pop_front_if(|_| unsettled.len() < self.prefetch)?;
        unsettled.insert(tag, message.clone());
        let acker = Box::new(Unsettled { origin: self.origin.clone(), tag });
        Some(Delivery {
            body: message.body,
            topic: message.topic,
            redeliveries: message.redeliveries,
            acker,
        })
    }
}

#[async_trait]
impl Deliveries for Flow {
    async fn next(&mut self) -> Result<Delivery, Error> {
        let mut changed = self.origin.broker.0.changed.subscribe();
        loop {
            if let Some(delivery) = self.take() {
                return Ok(delivery);
            }
            // The flow itself keeps the sender alive.
            let _ = changed.changed().await;
        }
    }

    async fn stop_intake(&mut self) -> Result<(), Error> {
        self.prefetch = 0;
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<(), Error> {
        Ok(())
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.origin.broker.change(&self.origin.group, |group| {
            let unsettled = group.unsettled.remove(&self.origin.number).unwrap_or_default();
            unsettled.into_values().rev().for_each(|message| group.requeue(message));
        });
    }
}

struct Unsettled {
    origin: Origin,
    tag: u64,
}

impl Unsettled {
    fn settle(&self, then: impl FnOnce(&mut Group, Message)) -> Result<(), Error> {
        self.origin.broker.change(&self.origin.group, |group| {
            let message = group
                .unsettled
                .get_mut(&self.origin.number)
                .and_then(|tags| tags.remove(&self.tag));
            let ended = || Error::backend("the memory broker", "the subscription has ended");
            message.map(|message| then(group, message)).ok_or_else(ended)
        })
    }
}

#[async_trait]
impl Acker for Unsettled {
    async fn ack(self: Box<Self>) -> Result<(), Error> {
        self.settle(|_, _| {})
    }

    async fn requeue(self: Box<Self>) -> Result<(), Error> {
        self.settle(Group::requeue)
    }

    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        self.settle(|group, message| {
            group.dead_letters.push(DeadLetter {
                body: message.body.to_vec(),
                topic: message.topic,
                group: self.origin.group.clone(),
                reason: cause.reason.to_string(),
                error: cause.error.clone(),
                attempts: cause.attempts,
                failed_at: Some(SystemTime::now()),
            });
        })
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        // After a settlement there is nothing left to requeue.
        let _ = self.settle(Group::requeue);
    }
}
