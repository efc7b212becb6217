//! AMQP cannot list queues, so groups record themselves in one that operators can read.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{FutureExt, StreamExt};
use lapin::{BasicProperties, message::Delivery, types::ShortString};
use sendoff_outbox::{Error, internal::within};
use serde::{Deserialize, Serialize};

use crate::{
    RabbitMq,
    sender::Message,
    topology::{Exchange, Plan, short},
    turn::Turn,
};

const PATIENCE: Duration = Duration::from_secs(3);
const MOST_RECORDS: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) group: String,
    pub(crate) feeds: BTreeSet<Feed>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub(crate) topic: String,
    pub(crate) queue: String,
    /// Whether sendoff declared the queue.
    pub(crate) is_own: bool,
}

/// All records, which go back when it is closed or dropped. Nobody else can read them meanwhile.
pub(crate) struct Directory<'a> {
    broker: &'a RabbitMq,
    turn: Turn,
    records: Vec<(u64, Record)>,
}

impl RabbitMq {
    /// A failure costs only the group's line in an operator's overview, so it stops no consumer.
    pub(crate) async fn record(&self, plan: &Plan) {
        let (link, group) = (&self.0.receiver, &plan.names.group);
        let record = async {
            link.declare_classic(&self.directory_name()?).await?;
            let Some(directory) = self.directory().await? else { return Ok(()) };
            let known = directory.feeds_of(group);
            let mut feeds = plan.feeds();
            let removed = |old: &&Feed| !feeds.iter().any(|new| new.topic == old.topic);
            feeds.extend(Vec::from_iter(known.iter().filter(removed).cloned()));
            if feeds != known {
                directory.add(&Record { group: group.clone(), feeds }).await?;
                directory.remove(group).await?;
            }
            directory.close().await
        };
        if let Err(error) = within(PATIENCE, &link.server, record).await {
            tracing::info!(group, %error, "`sendoff status` will not list this group");
        }
    }

    /// `None` if no group has recorded itself.
    pub(crate) async fn directory(&self) -> Result<Option<Directory<'_>>, Error> {
        let (link, name) = (&self.0.receiver, self.directory_name()?);
        let Some(mut turn) = link.take_turn(&name).await? else { return Ok(None) };
        let read = |it: Delivery| Some((it.delivery_tag, serde_json::from_slice(&it.data).ok()?));
        let mut records = Vec::new();
        for _ in 0..MOST_RECORDS {
            match link.run(turn.channel.basic_get(name.clone(), Default::default())).await? {
                Some(message) => records.extend(read(message.delivery)),
                None => break,
            }
        }
        // The consumer has taken the first, which arrived before those answers.
        let first = tokio::task::coop::unconstrained(turn.consumer.next()).now_or_never();
        records.extend(first.flatten().and_then(Result::ok).and_then(read));
        Ok(Some(Directory { broker: self, turn, records }))
    }

    fn directory_name(&self) -> Result<ShortString, Error> {
        short("queue's name", &format!("{}#groups", self.0.exchange))
    }
}

impl Directory<'_> {
    pub(crate) fn groups(&self) -> BTreeSet<String> {
        self.records.iter().map(|(_, record)| record.group.clone()).collect()
    }

    /// A group has two records if a process died between adding the new one and removing the old.
    pub(crate) fn feeds_of(&self, group: &str) -> BTreeSet<Feed> {
        self.records_of(group).flat_map(|(_, record)| record.feeds.clone()).collect()
    }

    pub(crate) async fn remove(&self, group: &str) -> Result<(), Error> {
        for tag in Vec::from_iter(self.records_of(group).map(|(tag, _)| *tag)) {
            self.broker
                .0
                .receiver
                .run(self.turn.channel.basic_ack(tag, Default::default()))
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn close(self) -> Result<(), Error> {
        self.broker.0.receiver.run(self.turn.channel.close(200, "done".into())).await
    }

    async fn add(&self, record: &Record) -> Result<(), Error> {
        let message = Message {
            exchange: Exchange::to_queues(),
            routing_key: self.broker.directory_name()?,
            properties: BasicProperties::default(),
            body: serde_json::to_vec(record).expect("strings always serialise").into(),
        };
        self.broker.0.sender.send_all(&[message]).await
    }

    fn records_of(&self, group: &str) -> impl Iterator<Item = &(u64, Record)> {
        self.records.iter().filter(move |(_, record)| record.group == group)
    }
}
