//! The exchanges and queues. RabbitMQ refuses a redeclaration with other arguments, so changing any
//! of them here breaks every queue that users already have.

use std::collections::BTreeSet;

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_consumer::Subscription;
use sendoff_outbox::{
    Error, Start,
    internal::{check_setting_name, ensure, is_pattern},
};

use crate::{
    RabbitMq,
    directory::Feed,
    layout::{Queue, QueueKind, Route},
};

/// A backstop for a message that keeps coming back although no claim counts its crashes. It is a
/// number because "unlimited" means "never again" to RabbitMQ 3.10, and 4 defaults to 20.
const DELIVERY_LIMIT: i32 = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub(crate) name: ShortString,
    /// `None` for one that must exist.
    pub(crate) kind: Option<ExchangeKind>,
}

impl Exchange {
    /// The one that routes to the queue that the key names.
    pub(crate) fn to_queues() -> Self {
        Self { name: ShortString::default(), kind: None }
    }

    pub(crate) fn fanout(name: ShortString) -> Self {
        Self { name, kind: Some(ExchangeKind::Fanout) }
    }

    pub(crate) async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        if self.name.as_str().is_empty() {
            return Ok(());
        }
        let (passive, kind) = (self.kind.is_none(), self.kind.clone().unwrap_or_default());
        let options = ExchangeDeclareOptions { durable: true, passive, ..Default::default() };
        channel.exchange_declare(self.name.clone(), kind, options, FieldTable::default()).await
    }
}

impl Route {
    /// The exchange and the key for a topic, or for a pattern of them.
    pub(crate) fn resolve(&self, topic: &str) -> Result<(Exchange, ShortString), Error> {
        let key = self.key.clone().unwrap_or_else(|| topic.replace('>', "*.#"));
        let name = short("exchange", &self.exchange)?;
        Ok((Exchange { name, kind: self.kind.clone() }, short("routing key", &key)?))
    }
}

/// The names that belong to one group. No group's name holds a `#`.
#[derive(Clone, Debug)]
pub(crate) struct GroupNames {
    pub(crate) group: String,
    pub(crate) queue: ShortString,
    pub(crate) dead_letter_exchange: Exchange,
    pub(crate) dead_letter_queue: ShortString,
    /// Where dead letters that block their keys come back.
    pub(crate) way_back: ShortString,
    /// An empty queue, at which those who look at the dead letters take turns.
    pub(crate) turnstile: ShortString,
}

impl GroupNames {
    pub(crate) fn new(exchange: &str, group: &str) -> Result<Self, Error> {
        check_setting_name("group", group)?;
        ensure(!group.ends_with(".dlq"), "a group's name must not end in `.dlq`")?;
        let name = |suffix| short("queue's name", &format!("{exchange}.{group}{suffix}"));
        Ok(Self {
            group: group.to_owned(),
            queue: name("")?,
            dead_letter_exchange: Exchange::fanout(name(".dlx")?),
            dead_letter_queue: name(".dlq")?,
            way_back: name("#again")?,
            turnstile: name("#look")?,
        })
    }

    /// The exchange, and the queue of the same name, where messages wait for `millis`. None has a
    /// longer name than the way back.
    pub(crate) fn waiting_room(&self, millis: u64) -> Exchange {
        let delay =
            if millis < 1000 { format!("{millis}ms") } else { format!("{}s", millis / 1000) };
        Exchange::fanout(ShortString::truncated(format!("{}#{delay}", self.queue)))
    }

    pub(crate) async fn declare_dead_letters(&self, channel: &Channel) -> lapin::Result<()> {
        // Looking at a dead letter counts as a delivery, and must never use it up.
        declare(channel, &self.dead_letter_queue, quorum(i32::MAX)).await?;
        bind(channel, &self.dead_letter_queue, &self.dead_letter_exchange, &ShortString::default())
            .await
    }

    /// When its time is up, a message goes to the queue that its routing key names.
    pub(crate) async fn declare_waiting_room(
        &self,
        channel: &Channel,
        millis: u64,
    ) -> lapin::Result<()> {
        let (room, mut arguments) = (self.waiting_room(millis), dead_lettering_to(""));
        arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt(millis.cast_signed()));
        declare(channel, &room.name, arguments).await?;
        bind(channel, &room.name, &room, &ShortString::default()).await
    }
}

/// Where one of a subscription's topics comes from.
pub(crate) struct Source {
    pub(crate) topic: String,
    pub(crate) exchange: Exchange,
    pub(crate) key: ShortString,
    queue: Queue,
}

/// All that one subscription needs of the broker.
pub(crate) struct Plan {
    pub(crate) names: GroupNames,
    pub(crate) sources: Vec<Source>,
    pub(crate) is_ordered: bool,
}

impl Plan {
    pub(crate) fn new(broker: &RabbitMq, subscription: &Subscription) -> Result<Self, Error> {
        let Subscription { group, topics, order, start, .. } = subscription;
        let names = GroupNames::new(&broker.0.exchange, group)?;
        let source = |topic: &String| {
            let route = broker.route(topic);
            ensure(
                !is_pattern(topic) || matches!(route.kind, None | Some(ExchangeKind::Topic)),
                "a topic with a wildcard needs a route to a topic exchange",
            )?;
            let queue = broker.0.queues.as_ref().and_then(|queues| queues(group, topic));
            let queue = queue.unwrap_or_else(|| Queue::quorum(names.queue.as_str()));
            short("queue's name", &queue.name)?;
            queue.arguments.iter().try_for_each(|(name, _)| short("argument", name).map(drop))?;
            let (exchange, key) = route.resolve(topic)?;
            Ok(Source { topic: topic.clone(), exchange, key, queue })
        };
        let sources: Vec<_> = topics.iter().map(source).collect::<Result<_, Error>>()?;
        let is_one_quorum =
            |it: &Source| it.queue.kind == QueueKind::Quorum && it.queue == sources[0].queue;
        ensure(
            order.is_none() || sources.iter().all(is_one_quorum),
            "RabbitMQ keeps a group in order only on one quorum queue that sendoff declares; leave \
             `ordered` out, or the group's own `Queue`",
        )?;
        ensure(
            *start != Some(Start::Beginning),
            "RabbitMQ keeps no history for a new group; leave `start_at` out",
        )?;
        Ok(Self { names, sources, is_ordered: order.is_some() })
    }

    pub(crate) fn feeds(&self) -> BTreeSet<Feed> {
        let feed = |Source { topic, queue, .. }: &Source| Feed {
            topic: topic.clone(),
            queue: queue.name.clone(),
            is_own: queue.kind != QueueKind::Existing,
        };
        self.sources.iter().map(feed).collect()
    }

    /// The queues to consume, each once.
    pub(crate) fn queues(&self) -> Vec<ShortString> {
        let mut names: Vec<_> = self.sources.iter().map(|it| it.queue.name.as_str()).collect();
        names.extend(self.is_ordered.then_some(self.names.way_back.as_str()));
        names.sort_unstable();
        names.dedup();
        names.into_iter().map(ShortString::truncated).collect()
    }

    pub(crate) async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        let own_arguments = || dead_lettering_to(self.names.dead_letter_exchange.name.as_str());
        self.names.declare_dead_letters(channel).await?;
        if self.is_ordered {
            declare(channel, &self.names.way_back, own_arguments()).await?;
        }
        for Source { exchange, key, queue, .. } in &self.sources {
            let name = ShortString::truncated(&queue.name);
            let mut arguments = match queue.kind {
                QueueKind::Existing => {
                    let passive = QueueDeclareOptions::default().passive();
                    channel.queue_declare(name, passive, FieldTable::default()).await?;
                    continue;
                }
                QueueKind::Quorum => own_arguments(),
                QueueKind::Classic => FieldTable::default(),
            };
            if self.is_ordered {
                arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
            }
            for (name, value) in &queue.arguments {
                arguments.insert(ShortString::truncated(name), text(value));
            }
            declare(channel, &name, arguments).await?;
            bind(channel, &name, exchange, key).await?;
        }
        Ok(())
    }
}

/// A name as AMQP carries it.
pub(crate) fn short(what: &str, name: &str) -> Result<ShortString, Error> {
    if name.len() > 255 || name.contains(char::is_control) {
        return Err(Error::Config(format!(
            "the {what} must be printable text of at most 255 bytes"
        )));
    }
    Ok(ShortString::truncated(name))
}

pub(crate) fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

fn quorum(delivery_limit: i32) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments
        .insert("x-queue-type".into(), text("quorum"))
        .insert("x-delivery-limit".into(), AMQPValue::LongInt(delivery_limit));
    arguments
}

fn dead_lettering_to(exchange: &str) -> FieldTable {
    let mut arguments = quorum(DELIVERY_LIMIT);
    arguments
        .insert("x-dead-letter-exchange".into(), text(exchange))
        // Without both of these, the broker's own dead-lettering can lose a message.
        .insert("x-dead-letter-strategy".into(), text("at-least-once"))
        .insert("x-overflow".into(), text("reject-publish"));
    arguments
}

async fn declare(
    channel: &Channel,
    name: &ShortString,
    arguments: FieldTable,
) -> lapin::Result<()> {
    channel.queue_declare(name.clone(), QueueDeclareOptions::durable(), arguments).await.map(drop)
}

async fn bind(
    channel: &Channel,
    queue: &ShortString,
    exchange: &Exchange,
    key: &ShortString,
) -> lapin::Result<()> {
    // Every queue is bound to the default exchange already.
    if exchange.name.as_str().is_empty() {
        return Ok(());
    }
    exchange.declare(channel).await?;
    let (queue, exchange) = (queue.clone(), exchange.name.clone());
    channel
        .queue_bind(queue, exchange, key.clone(), Default::default(), FieldTable::default())
        .await
}
