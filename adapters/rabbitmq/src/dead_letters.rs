//! Writing, reading and redriving a group's dead letters.

use std::time::Duration;

use lapin::{
    BasicProperties, Channel,
    message::{BasicGetMessage, Delivery},
    options::BasicAckOptions,
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_consumer::{Cause, DeadLetter};
use sendoff_outbox::{Backoff, Error, internal::printable};
use tokio::time::{Instant, sleep};

use crate::{
    RabbitMq,
    sender::Message,
    topology::{GroupNames, declare_dead_letters, text},
};

const TOPIC: &str = "sendoff-topic";
const GROUP: &str = "sendoff-group";
const REASON: &str = "sendoff-reason";
const ERROR: &str = "sendoff-error";
const ATTEMPTS: &str = "sendoff-attempts";
const FAILED_AT: &str = "sendoff-failed-at";

/// All headers travel in one frame, and one that is too large closes the whole connection.
const FOREIGN_HEADER_BYTES: usize = 64 << 10;
const BURY_RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// Requeueing runs the handler again, so a dead letter waits this long for the broker first.
const BURY_PATIENCE: Duration = Duration::from_secs(300);
const PEEK_BYTES: usize = 64 << 20;
const REDRIVE_BATCH: (u64, usize) = (100, 8 << 20);

pub(crate) fn dead_letter<'a>(
    names: &GroupNames,
    topic: &str,
    original: &BasicProperties,
    body: &'a [u8],
    cause: &Cause,
) -> Message<'a> {
    let mut headers = portable_headers(original, topic);
    headers
        .insert(GROUP.into(), text(&names.group))
        .insert(REASON.into(), text(cause.reason.as_str()))
        .insert(ERROR.into(), text(&cause.error))
        .insert(ATTEMPTS.into(), AMQPValue::LongLongInt(cause.attempts.into()))
        .insert(FAILED_AT.into(), text(&jiff::Timestamp::now().to_string()));
    Message {
        routing_key: ShortString::truncated(printable(topic)),
        properties: portable_properties(original).with_headers(headers),
        body: body.into(),
    }
}

impl RabbitMq {
    /// Publishes a dead letter, until the broker confirms it or the delivery is taken back.
    pub(crate) async fn bury(
        &self,
        names: &GroupNames,
        message: Message<'_>,
        is_taken_back: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let (messages, began) = ([message], Instant::now());
        let mut failures = 0;
        loop {
            let Err(error) = self.send_all(&names.dead_letter_exchange, &messages).await else {
                return Ok(());
            };
            if is_taken_back() || began.elapsed() > BURY_PATIENCE {
                return Err(error);
            }
            tracing::warn!(group = names.group, %error, "a dead letter waits for the broker");
            failures += 1;
            sleep(BURY_RETRIES.delay(failures)).await;
            // Someone may have deleted the queue or its exchange. If this fails, so does the next try.
            let link = &self.0.receiver;
            if let Ok(channel) = link.call(link.channel()).await {
                let _ = link.run(declare_dead_letters(&channel, names)).await;
            }
        }
    }

    pub(crate) async fn peek(
        &self,
        names: &GroupNames,
        limit: usize,
    ) -> Result<Vec<DeadLetter>, Error> {
        let link = &self.0.receiver;
        let channel = link.call(link.channel()).await?;
        let (mut letters, mut bytes) = (Vec::new(), 0);
        while letters.len() < limit
            && bytes < PEEK_BYTES
            && let Some(message) = self.take(&channel, names).await?
        {
            bytes += message.data.len();
            letters.push(read(&names.group, message.delivery));
        }
        // Closing gives back what was not acknowledged.
        link.run(channel.close(200, "done".into())).await.map(|()| letters)
    }

    /// A dead letter is acknowledged only after its copy is confirmed, so an interruption loses none.
    pub(crate) async fn move_back(&self, names: &GroupNames) -> Result<u64, Error> {
        let link = &self.0.receiver;
        let channel = link.call(link.channel()).await?;
        // Only those that were there at the start: one that fails again would go round for ever.
        let (mut moved, mut total) = (0, None);
        loop {
            let (mut batch, mut bytes, mut last_tag) = (Vec::new(), 0, 0);
            while (batch.len() as u64) < total.map_or(1, |total| REDRIVE_BATCH.0.min(total - moved))
                && bytes < REDRIVE_BATCH.1
                && let Some(BasicGetMessage { delivery, message_count }) =
                    self.take(&channel, names).await?
            {
                total.get_or_insert(u64::from(message_count) + 1);
                (bytes, last_tag) = (bytes + delivery.data.len(), delivery.delivery_tag);
                let headers = portable_headers(&delivery.properties, &topic_of(&delivery));
                let properties = portable_properties(&delivery.properties).with_headers(headers);
                batch.push(Message {
                    routing_key: names.queue.clone(),
                    properties,
                    body: delivery.data.into(),
                });
            }
            if batch.is_empty() {
                return link.run(channel.close(200, "done".into())).await.map(|()| moved);
            }
            // The default exchange routes to the queue of that name, so no other group gets a copy.
            self.send_all(&ShortString::default(), &batch).await?;
            link.run(channel.basic_ack(last_tag, BasicAckOptions { multiple: true })).await?;
            moved += batch.len() as u64;
        }
    }

    async fn take(
        &self,
        channel: &Channel,
        names: &GroupNames,
    ) -> Result<Option<BasicGetMessage>, Error> {
        self.0
            .receiver
            .run(channel.basic_get(names.dead_letter_queue.clone(), Default::default()))
            .await
    }

    async fn send_all(
        &self,
        exchange: &ShortString,
        messages: &[Message<'_>],
    ) -> Result<(), Error> {
        let results = self.0.sender.send(exchange, messages).await?;
        results
            .into_iter()
            .collect::<Result<(), _>>()
            .map_err(|error| Error::backend(&self.0.sender.link.server, error))
    }
}

fn read(group: &str, delivery: Delivery) -> DeadLetter {
    let header = |name| text_header(&delivery.properties, name);
    DeadLetter {
        topic: topic_of(&delivery),
        group: group.to_owned(),
        reason: header(REASON).or_else(|| header("x-first-death-reason")).unwrap_or_default(),
        error: header(ERROR).unwrap_or_default(),
        attempts: number_header(&delivery.properties, ATTEMPTS).unwrap_or(0),
        failed_at: header(FAILED_AT)
            .and_then(|time| time.parse::<jiff::Timestamp>().ok()?.try_into().ok()),
        body: delivery.data,
    }
}

/// A redriven message arrives under its queue's name, and carries its topic in a header.
pub(crate) fn topic_of(delivery: &Delivery) -> String {
    text_header(&delivery.properties, TOPIC).unwrap_or_else(|| delivery.routing_key.to_string())
}

fn header<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a AMQPValue> {
    properties.headers().as_ref()?.inner().get(name)
}

fn text_header(properties: &BasicProperties, name: &str) -> Option<String> {
    Some(printable(&String::from_utf8_lossy(
        header(properties, name)?.as_long_string()?.as_bytes(),
    )))
}

pub(crate) fn number_header(properties: &BasicProperties, name: &str) -> Option<u32> {
    let value = header(properties, name)?;
    value.as_long_long_int().or_else(|| value.as_long_int().map(i64::from))?.try_into().ok()
}

/// The sender's own headers, without those that command the broker or tell of an earlier death.
fn portable_headers(original: &BasicProperties, topic: &str) -> FieldTable {
    const BROKERS: [&str; 5] =
        ["x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count"];
    let mut headers = FieldTable::default();
    let mut room = FOREIGN_HEADER_BYTES;
    for (name, value) in original.headers().iter().flat_map(FieldTable::inner) {
        let is_foreign = !["CC", "BCC"].contains(&name.as_str())
            && !BROKERS.iter().chain(&["sendoff-"]).any(|prefix| name.as_str().starts_with(prefix));
        // No value takes more bytes on the wire than it does to print.
        if is_foreign && let Some(left) = room.checked_sub(format!("{name:?}{value:?}").len()) {
            room = left;
            headers.insert(name.clone(), value.clone());
        }
    }
    headers.insert(TOPIC.into(), text(topic));
    headers
}

/// Leaves out the expiration, which would discard a dead letter, and the user id, which the broker
/// accepts only from that user.
fn portable_properties(original: &BasicProperties) -> BasicProperties {
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(_, Setter); 7] = [
        (original.message_id(), BasicProperties::with_message_id),
        (original.kind(), BasicProperties::with_type),
        (original.content_type(), BasicProperties::with_content_type),
        (original.content_encoding(), BasicProperties::with_content_encoding),
        (original.correlation_id(), BasicProperties::with_correlation_id),
        (original.reply_to(), BasicProperties::with_reply_to),
        (original.app_id(), BasicProperties::with_app_id),
    ];
    let properties = original
        .timestamp()
        .iter()
        .fold(BasicProperties::default(), |to, &time| to.with_timestamp(time));
    texts.into_iter().fold(properties, |to, (value, set)| match value {
        Some(value) => set(to, ShortString::truncated(printable(value.as_str()))),
        None => to,
    })
}
