//! A message from a queue, and the copies that are made of it.

use bytes::Bytes;
use lapin::{
    BasicProperties,
    message::Delivery,
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_consumer::internal::headers;
use sendoff_outbox::{RawMessage, internal::printable};

use crate::{
    sender::Message,
    topology::{Exchange, Source, text},
};

/// The queue that a copy is to come back to.
pub(crate) const QUEUE: &str = "sendoff-queue";
/// All headers travel in one frame, and one that is too large closes the whole connection.
const FOREIGN_HEADER_BYTES: usize = 64 << 10;

pub(crate) struct Received {
    pub(crate) topic: String,
    properties: BasicProperties,
    body: Bytes,
    pub(crate) queue: ShortString,
}

impl Received {
    pub(crate) fn read(
        delivery: Delivery,
        queue: ShortString,
        sources: &[Source],
    ) -> (Self, RawMessage) {
        let Delivery { exchange, routing_key, properties, data, .. } = delivery;
        let texts =
            properties.headers().iter().flat_map(FieldTable::inner).filter_map(|(name, it)| {
                Some((
                    name.to_string(),
                    String::from_utf8_lossy(it.as_long_string()?.as_bytes()).into_owned(),
                ))
            });
        let mut message = RawMessage {
            topic: String::new(),
            id: properties.message_id().as_ref().map(ShortString::to_string),
            content_type: properties.content_type().as_ref().map(ShortString::to_string),
            headers: texts.collect(),
            body: data.into(),
        };
        let source =
            sources.iter().find(|it| it.key == routing_key && it.exchange.name == exchange);
        message.topic = match (message.headers.get(headers::TOPIC), source) {
            (Some(topic), _) => printable(topic),
            (None, Some(source)) => source.topic.clone(),
            (None, None) => routing_key.to_string(),
        };
        (
            Self { topic: message.topic.clone(), properties, body: message.body.clone(), queue },
            message,
        )
    }

    /// An entry of this pack, as if it had come alone.
    pub(crate) fn part(&self, RawMessage { id, content_type, body, .. }: RawMessage) -> Self {
        let short = |text: Option<String>| ShortString::truncated(text.unwrap_or_default());
        let properties = BasicProperties::default()
            .with_message_id(short(id))
            .with_content_type(short(content_type));
        Self { topic: self.topic.clone(), properties, body, queue: self.queue.clone() }
    }

    pub(crate) fn copy(
        &self,
        exchange: Exchange,
        routing_key: ShortString,
        annotations: Vec<(&'static str, String)>,
    ) -> Message {
        let mut headers = self.portable_headers();
        headers
            .insert(headers::TOPIC.into(), text(&self.topic))
            .insert(QUEUE.into(), text(self.queue.as_str()));
        for (name, value) in annotations {
            headers.insert(name.into(), text(&value));
        }
        let properties = self.portable_properties().with_headers(headers);
        Message { exchange, routing_key, properties, body: self.body.clone() }
    }

    /// The sender's own headers, without those that command the broker or tell of an earlier death.
    fn portable_headers(&self) -> FieldTable {
        const BROKERS: [&str; 5] =
            ["x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count"];
        let (mut portable, mut room) = (FieldTable::default(), FOREIGN_HEADER_BYTES);
        for (name, value) in self.properties.headers().iter().flat_map(FieldTable::inner) {
            let is_foreign =
                !["CC", "BCC"].iter().chain(&headers::ALL).any(|it| *it == name.as_str())
                    && !BROKERS.iter().any(|prefix| name.as_str().starts_with(prefix));
            let size = match value {
                AMQPValue::LongString(text) => text.as_bytes().len(),
                // No value takes more bytes on the wire than it does to print.
                other => format!("{other:?}").len(),
            };
            if is_foreign && let Some(left) = room.checked_sub(name.as_str().len() + size + 6) {
                room = left;
                portable.insert(name.clone(), value.clone());
            }
        }
        portable
    }

    /// Leaves out the expiration, which would discard a copy, and the user id, which the broker
    /// accepts only from that user.
    fn portable_properties(&self) -> BasicProperties {
        type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
        let original = &self.properties;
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
}
