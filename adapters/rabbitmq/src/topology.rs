//! The exchanges and queues. RabbitMQ refuses a redeclaration with other arguments, so changing any
//! of them here breaks every queue that users already have.

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_outbox::{
    Error,
    internal::{check_setting_name, ensure},
};

/// A backstop for a message that keeps coming back although no claim counts its crashes. It is a
/// number because "unlimited" means "never again" to RabbitMQ 3.10, and 4 defaults to 20.
const DELIVERY_LIMIT: i32 = 10_000;

/// The names that belong to one group.
#[derive(Clone, Debug)]
pub(crate) struct GroupNames {
    pub(crate) group: String,
    pub(crate) queue: ShortString,
    pub(crate) dead_letter_exchange: ShortString,
    pub(crate) dead_letter_queue: ShortString,
}

impl GroupNames {
    pub(crate) fn new(exchange: &ShortString, group: &str) -> Result<Self, Error> {
        check_setting_name("group", group)?;
        ensure(!group.ends_with(".dlq"), "a group's name must not end in `.dlq`")?;
        let name = |suffix| short("queue's name", format!("{exchange}.{group}{suffix}"));
        Ok(Self {
            group: group.to_owned(),
            queue: name("")?,
            dead_letter_exchange: name(".dlx")?,
            dead_letter_queue: name(".dlq")?,
        })
    }
}

/// A safe id as AMQP carries it.
pub(crate) fn short(what: &'static str, name: String) -> Result<ShortString, Error> {
    check_setting_name(what, &name).map(|()| ShortString::truncated(name))
}

pub(crate) async fn declare_exchange(
    channel: &Channel,
    name: &ShortString,
    kind: ExchangeKind,
) -> lapin::Result<()> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name.clone(), kind, durable, FieldTable::default()).await
}

pub(crate) async fn declare_dead_letters(
    channel: &Channel,
    names: &GroupNames,
) -> lapin::Result<()> {
    declare_exchange(channel, &names.dead_letter_exchange, ExchangeKind::Fanout).await?;
    // Looking at a dead letter counts as a delivery, and must never use it up.
    declare_queue(channel, &names.dead_letter_queue, i32::MAX, FieldTable::default()).await?;
    bind(channel, &names.dead_letter_queue, &names.dead_letter_exchange, ShortString::default())
        .await
}

pub(crate) async fn declare_group(
    channel: &Channel,
    exchange: &ShortString,
    names: &GroupNames,
    topics: Vec<ShortString>,
) -> lapin::Result<()> {
    declare_exchange(channel, exchange, ExchangeKind::Topic).await?;
    declare_dead_letters(channel, names).await?;
    let mut arguments = FieldTable::default();
    arguments
        .insert("x-dead-letter-exchange".into(), text(names.dead_letter_exchange.as_str()))
        // Without both of these, the broker's own dead-lettering can lose a message.
        .insert("x-dead-letter-strategy".into(), text("at-least-once"))
        .insert("x-overflow".into(), text("reject-publish"));
    declare_queue(channel, &names.queue, DELIVERY_LIMIT, arguments).await?;
    for topic in topics {
        bind(channel, &names.queue, exchange, topic).await?;
    }
    Ok(())
}

pub(crate) fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

async fn declare_queue(
    channel: &Channel,
    name: &ShortString,
    delivery_limit: i32,
    mut arguments: FieldTable,
) -> lapin::Result<()> {
    arguments
        .insert("x-queue-type".into(), text("quorum"))
        .insert("x-delivery-limit".into(), AMQPValue::LongInt(delivery_limit));
    channel.queue_declare(name.clone(), QueueDeclareOptions::durable(), arguments).await.map(drop)
}

async fn bind(
    channel: &Channel,
    queue: &ShortString,
    exchange: &ShortString,
    key: ShortString,
) -> lapin::Result<()> {
    channel
        .queue_bind(queue.clone(), exchange.clone(), key, Default::default(), FieldTable::default())
        .await
}
