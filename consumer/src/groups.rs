use async_trait::async_trait;
use sendoff_outbox::{Entry, Error, PublishError};

use crate::Subscriber;

/// What an operator can do with a broker's groups, without their code.
#[async_trait]
pub trait GroupAdmin: Subscriber {
    /// The kind of broker, in lower case.
    fn kind(&self) -> &'static str;

    /// Every group that has been set up, or only the one of this name.
    async fn groups(&self, only: Option<&str>) -> Result<Vec<GroupState>, Error>;

    /// How many messages await the group beyond [`GroupState::queued`], in places that cost more to count.
    async fn delayed(&self, _group: &str) -> Result<u64, Error> {
        Ok(0)
    }

    /// Sends the entries to this group alone, in order, and waits until the broker has them.
    async fn send_to(&self, group: &str, entries: &[Entry]) -> Result<(), Error>;

    /// Publishes the entries in order, even if the broker remembers their ids.
    async fn republish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>>;

    /// Deletes what sendoff has made for the group, with its messages and dead letters.
    async fn remove_group(&self, group: &str) -> Result<(), Error>;
}

/// A group, as its broker knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupState {
    /// Its name.
    pub name: String,
    /// The topics that it has subscribed to.
    pub topics: Vec<String>,
    /// The messages that await it, or `None` if its queue has been deleted.
    pub queued: Option<u64>,
    /// Its dead letters.
    pub dead: u64,
    /// Whether a replica is taking its messages.
    pub is_running: bool,
}
