//! Reading a queue without emptying it hides its messages from other readers, so readers take turns.

use std::time::Duration;

use lapin::{
    Channel, Consumer,
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{FieldTable, ShortString},
};
use sendoff_outbox::{Backoff, Error};
use tokio::time::{Instant, sleep};

use crate::{
    link::{Link, consume},
    topology::text,
};

pub(crate) const POLLS: Backoff =
    Backoff::new(Duration::from_millis(5), Duration::from_millis(200));

/// The only consumer of a classic queue, which has taken at most one message. It lasts as its channel does.
pub(crate) struct Turn {
    pub(crate) channel: Channel,
    pub(crate) consumer: Consumer,
}

impl Link {
    /// No other kind of queue has exclusive consumers.
    pub(crate) async fn declare_classic(&self, queue: &ShortString) -> Result<(), Error> {
        let (channel, mut classic) = (self.call(self.channel()).await?, FieldTable::default());
        classic.insert("x-queue-type".into(), text("classic"));
        let declare = channel.queue_declare(queue.clone(), QueueDeclareOptions::durable(), classic);
        self.run(declare).await.map(drop)
    }

    /// `None` if the queue is not there.
    pub(crate) async fn take_turn(&self, queue: &ShortString) -> Result<Option<Turn>, Error> {
        let (deadline, mut polls) = (Instant::now() + self.timeout, 0);
        loop {
            let channel = self.call(self.channel()).await?;
            self.run(channel.basic_qos(1, Default::default())).await?;
            let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
            match self.find(consume(&channel, queue, alone)).await {
                Err(Error::Backend { message, .. }) if message.contains("in exclusive use") => {
                    polls += 1
                }
                found => return Ok(found?.map(|consumer| Turn { channel, consumer })),
            }
            if Instant::now() > deadline {
                let problem =
                    "someone else is going through the same messages; try again when they are done";
                return Err(Error::backend(&self.server, problem));
            }
            sleep(POLLS.delay(polls)).await;
        }
    }
}
