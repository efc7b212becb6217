use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use sendoff_consumer::{
    Acker, Cause, Content, DeadLetter, Decision, Deliveries, Delivery, KeyOrder, OnDeadLetter,
    Subscriber, Subscription,
};
use sendoff_outbox::{
    Entry, Error, PublishError, Publisher, RawMessage,
    internal::{covers, lock, pack},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

/// A broker in this process, with a queue and dead letters for each group. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryBroker(Arc<Shared>);

#[derive(Default)]
struct Shared {
    groups: Mutex<BTreeMap<String, Group>>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Group {
    topics: HashSet<String>,
    order: Option<OnDeadLetter>,
    queue: VecDeque<Message>,
    dead_letters: BTreeMap<u64, (DeadLetter, Message)>,
    /// By subscription, then by tag.
    unsettled: HashMap<u64, BTreeMap<u64, Message>>,
    last_number: u64,
}

#[derive(Clone)]
struct Message {
    raw: RawMessage,
    key: Option<String>,
    attempts: u32,
    due_at: Instant,
}

impl Message {
    fn new(raw: RawMessage, key: Option<&str>) -> Self {
        Self { raw, key: key.map(str::to_owned), attempts: 0, due_at: Instant::now() }
    }

    fn part(raw: RawMessage) -> Self {
        match raw.entry() {
            Ok(entry) => Self::new(RawMessage::of(&entry), entry.key()),
            Err(_) => Self::new(raw, None),
        }
    }
}

impl Group {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// The messages that no earlier one of their key holds back, with their places in the queue.
    fn free(&self) -> impl Iterator<Item = (usize, &Message)> {
        let unsettled = self.unsettled.values().flat_map(BTreeMap::values);
        let dead = self.dead_letters.values().map(|(_, message)| message);
        let mut taken: HashSet<_> = match self.order {
            None => HashSet::new(),
            Some(OnDeadLetter::Continue) => unsettled.map(|message| &message.key).collect(),
            Some(OnDeadLetter::BlockKey) => unsettled.chain(dead).map(|it| &it.key).collect(),
        };
        self.queue.iter().enumerate().filter(move |(_, message)| {
            self.order.is_none() || message.key.is_none() || taken.insert(&message.key)
        })
    }
}

impl MemoryBroker {
    /// A broker with no groups.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every group's dead letters.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        let groups = lock(&self.0.groups);
        groups.values().flat_map(|it| it.dead_letters.values()).map(|it| it.0.clone()).collect()
    }

    /// Waits until every message is acknowledged, dead, or behind a dead one.
    pub async fn until_idle(&self) {
        let is_idle = |group: &Group| {
            group.unsettled.values().all(BTreeMap::is_empty) && group.free().next().is_none()
        };
        let mut changed = self.0.changed.subscribe();
        while !lock(&self.0.groups).values().all(is_idle) {
            // The broker itself keeps the sender alive.
            let _ = changed.changed().await;
        }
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
            let message = Message::new(RawMessage::of(entry), entry.key());
            let mut result = Err(PublishError::Unroutable);
            for group in groups.values_mut() {
                if group.topics.iter().any(|pattern| covers(pattern, entry.topic())) {
                    // Order is kept by each message's key, and a pack has none.
                    match group.order.filter(|_| pack::is_pack(entry)).map(|_| pack::open(entry)) {
                        Some(Ok(parts)) => group.queue.extend(parts.into_iter().map(Message::part)),
                        _ => group.queue.push_back(message.clone()),
                    }
                    result = Ok(());
                }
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
            group.topics.extend(subscription.topics.iter().cloned());
            group.order = subscription.order;
        });
        Ok(())
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<Box<dyn Deliveries>, Error> {
        self.setup(subscription).await?;
        let number = self.change(&subscription.group, Group::next_number);
        let origin = Origin { broker: self.clone(), group: subscription.group.clone(), number };
        Ok(Box::new(Flow { origin, prefetch: subscription.prefetch.into() }))
    }

    async fn sift_dead_letters(
        &self,
        group: &str,
        decide: &mut (dyn for<'a> FnMut(&'a DeadLetter) -> Decision + Send),
    ) -> Result<(), Error> {
        for (number, (letter, _)) in self.change(group, |group| group.dead_letters.clone()) {
            let decision = match decide(&letter) {
                Decision::Keep => continue,
                Decision::Stop => break,
                decision => decision,
            };
            self.change(group, |group| {
                match (group.dead_letters.remove(&number), decision, group.order) {
                    (Some((_, message)), Decision::Redrive, Some(OnDeadLetter::BlockKey)) => {
                        group.queue.push_front(message);
                    }
                    (Some((_, message)), Decision::Redrive, _) => group.queue.push_back(message),
                    _ => {}
                }
            });
        }
        Ok(())
    }

    fn is_durable(&self) -> bool {
        false
    }

    fn key_order(&self) -> KeyOrder {
        KeyOrder::PerKey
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
    /// A delivery, or else when one will be due.
    fn take(&self) -> Result<Delivery, Option<Instant>> {
        let (mut groups, now) = (lock(&self.origin.broker.0.groups), Instant::now());
        let group = groups.get_mut(&self.origin.group).ok_or(None)?;
        if group.unsettled.entry(self.origin.number).or_default().len() >= self.prefetch {
            return Err(None);
        }
        let due = group.free().find(|(_, message)| message.due_at <= now).map(|(place, _)| place);
        let place = due.ok_or_else(|| group.free().map(|(_, message)| message.due_at).min())?;
        let (message, tag) = (group.queue.remove(place).ok_or(None)?, group.next_number());
        group.unsettled.entry(self.origin.number).or_default().insert(tag, message.clone());
        let acker = Box::new(Unsettled { origin: self.origin.clone(), tag });
        Ok(Delivery {
            content: Content::Raw(message.raw),
            attempts: message.attempts,
            is_redelivery: true,
            decision: None,
            acker,
        })
    }
}

#[async_trait]
impl Deliveries for Flow {
    async fn next(&mut self) -> Result<Delivery, Error> {
        let mut changed = self.origin.broker.0.changed.subscribe();
        loop {
            let due_at = match self.take() {
                Ok(delivery) => return Ok(delivery),
                Err(due_at) => due_at,
            };
            tokio::select! {
                // The flow itself keeps the sender alive.
                _ = changed.changed() => {}
                () = sleep_until(due_at.unwrap_or_else(Instant::now)), if due_at.is_some() => {}
            }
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
            unsettled.into_values().rev().for_each(|message| group.queue.push_front(message));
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

    fn store(&self, group: &mut Group, message: Message, wait: Option<Duration>, cause: &Cause) {
        if let Some(wait) = wait {
            let (attempts, due_at) = (cause.attempts, Instant::now() + wait);
            return group.queue.push_front(Message { attempts, due_at, ..message });
        }
        let letter = DeadLetter {
            message: message.raw.clone(),
            group: self.origin.group.clone(),
            reason: cause.reason.to_string(),
            error: cause.error.clone(),
            attempts: cause.attempts,
            failed_at: Some(SystemTime::now()),
        };
        let number = group.next_number();
        group.dead_letters.insert(number, (letter, Message { attempts: 0, ..message }));
    }

    fn put_back(&self) -> Result<(), Error> {
        self.settle(|group, message| group.queue.push_front(message))
    }
}

#[async_trait]
impl Acker for Unsettled {
    async fn ack(self: Box<Self>) -> Result<(), Error> {
        self.settle(|_, _| {})
    }

    async fn requeue(self: Box<Self>) -> Result<(), Error> {
        self.put_back()
    }

    async fn delay(self: Box<Self>, wait: Duration, cause: &Cause) -> Result<(), Error> {
        self.settle(|group, message| self.store(group, message, Some(wait), cause))
    }

    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        self.settle(|group, message| self.store(group, message, None, cause))
    }

    async fn set_aside(
        &self,
        part: RawMessage,
        wait: Option<Duration>,
        cause: &Cause,
    ) -> Result<(), Error> {
        self.settle(|group, pack| {
            group.unsettled.entry(self.origin.number).or_default().insert(self.tag, pack);
            self.store(group, Message::new(part, None), wait, cause);
        })
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        // After a settlement there is nothing left to put back.
        let _ = self.put_back();
    }
}
