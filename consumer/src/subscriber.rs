use std::{fmt, sync::Arc, time::SystemTime};

use async_trait::async_trait;
use sendoff_outbox::{Check, Entry, EntryError, Error};

use crate::Cause;

/// Delivers a broker's messages to groups: replicas of a group compete, and each group gets a copy.
#[async_trait]
pub trait Subscriber: Send + Sync + 'static {
    /// Declares the group's queue, its bindings and its place for dead letters. From then on, the
    /// topics' messages are kept for the group.
    async fn setup(&self, subscription: &Subscription) -> Result<(), Error>;

    /// Sets the subscription up, and starts delivering.
    async fn subscribe(&self, subscription: &Subscription) -> Result<Box<dyn Deliveries>, Error>;

    /// The group's first dead letters, which stay where they are.
    async fn dead_letters(&self, group: &str, limit: usize) -> Result<Vec<DeadLetter>, Error>;

    /// Sends the group's dead letters back to that group alone, and returns how many there were.
    async fn redrive(&self, group: &str) -> Result<u64, Error>;

    /// Whether messages survive a restart.
    fn is_durable(&self) -> bool;

    /// Whether a group gets its messages one at a time and in order, across replicas.
    fn is_ordered(&self) -> bool {
        false
    }

    /// The state of the connection, without I/O.
    fn health(&self) -> Option<Check> {
        None
    }
}

/// What a group wants delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The group's name, a safe id.
    pub group: String,
    /// Its topics, each a safe id.
    pub topics: Vec<String>,
    /// The most deliveries that one replica has unsettled.
    pub prefetch: u16,
}

impl Subscription {
    /// A subscription of `group` to `topics`.
    pub fn new(group: &str, topics: impl IntoIterator<Item: Into<String>>, prefetch: u16) -> Self {
        Self {
            group: group.to_owned(),
            topics: topics.into_iter().map(Into::into).collect(),
            prefetch,
        }
    }
}

/// One replica's flow of messages. Dropping it returns the unsettled ones to the group.
#[async_trait]
pub trait Deliveries: Send {
    /// The next message. After an error the flow is over, and the caller subscribes again.
    /// It must be cancel-safe.
    async fn next(&mut self) -> Result<Delivery, Error>;

    /// Asks for no more messages. Those already delivered can still be settled.
    async fn stop_intake(&mut self) -> Result<(), Error>;

    /// Ends the flow once the broker has every settlement so far.
    async fn close(self: Box<Self>) -> Result<(), Error>;
}

/// A message as the broker delivered it.
pub struct Delivery {
    /// Its bytes, which the acker may share in order to dead-letter them.
    pub body: Arc<Vec<u8>>,
    /// The topic that it was published to.
    pub topic: String,
    /// How often it was delivered before.
    pub redeliveries: u32,
    /// Settles it.
    pub acker: Box<dyn Acker>,
}

/// Settles one delivery, once. Dropping it requeues the message.
#[async_trait]
pub trait Acker: Send {
    /// The group is done with the message.
    async fn ack(self: Box<Self>) -> Result<(), Error>;

    /// The message is to be delivered again.
    async fn requeue(self: Box<Self>) -> Result<(), Error>;

    /// Keeps the message's bytes and `cause` as a dead letter. If that fails, it is requeued.
    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error>;
}

/// A message that a group gave up on.
#[derive(Clone)]
pub struct DeadLetter {
    /// The original bytes.
    pub body: Vec<u8>,
    /// The topic that it was published to.
    pub topic: String,
    /// The group that gave up.
    pub group: String,
    /// The name of a [`Reason`](crate::Reason), or the broker's own if it was the one to give up.
    pub reason: String,
    /// The last error.
    pub error: String,
    /// How often a handler was started on it.
    pub attempts: u32,
    /// When the group gave up.
    pub failed_at: Option<SystemTime>,
}

impl DeadLetter {
    /// The entry, unless the message was not an envelope.
    pub fn entry(&self) -> Result<Entry, EntryError> {
        Entry::from_envelope(&self.topic, &self.body)
    }
}

// Leaves out the body, because `Debug` ends up in logs.
impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("topic", &self.topic)
            .field("group", &self.group)
            .field("reason", &self.reason)
            .field("error", &self.error)
            .field("attempts", &self.attempts)
            .finish_non_exhaustive()
    }
}
