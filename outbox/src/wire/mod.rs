//! How an entry looks on a broker.

mod cloud_events;
pub mod pack;
mod plain_json;

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;

pub use plain_json::PlainJson;

use crate::{Entry, EntryError, PublishError};

const JSON: &str = "application/json";
/// The envelope without its payload, so that a format with fewer fields loses none.
const ENVELOPE_HEADER: &str = "sendoff-envelope";
/// Both brokers want all headers in about 64 KiB, and a dead letter adds a few.
const HEADER_BYTES: usize = 48 << 10;

/// What a broker's messages look like. Consumers read all of these without being told.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One JSON object that holds the payload and all else.
    #[default]
    Envelope,
    /// A CloudEvent in structured JSON.
    CloudEvents {
        /// The `source` of each event, such as `/orders`.
        source: String,
    },
    /// The payload alone, with all else in headers.
    Bare,
}

/// An entry in a [`Format`], for a publisher to send.
#[derive(Clone)]
#[non_exhaustive]
pub struct Encoded<'a> {
    /// The body's media type.
    pub content_type: &'a str,
    /// Names and values, without line breaks.
    pub headers: Vec<(&'static str, String)>,
    /// The body.
    pub body: Vec<u8>,
}

impl Format {
    /// Fails if the entry's metadata does not fit in a broker's headers.
    pub fn encode<'a>(&self, entry: &'a Entry) -> Result<Encoded<'a>, PublishError> {
        let (content_type, headers, body) =
            match if pack::is_pack(entry) { &Self::Bare } else { self } {
                Self::Envelope => (JSON, Vec::new(), entry.to_envelope()),
                Self::CloudEvents { source } => {
                    (cloud_events::MEDIA_TYPE, Vec::new(), cloud_events::encode(entry, source))
                }
                Self::Bare => (
                    entry.content_type().unwrap_or(JSON),
                    headers(entry)?,
                    entry.payload().to_vec(),
                ),
            };
        Ok(Encoded { content_type, headers, body })
    }
}

fn headers(entry: &Entry) -> Result<Vec<(&'static str, String)>, PublishError> {
    let envelope = entry.envelope_without_payload();
    if envelope.len() > HEADER_BYTES {
        return Err(PublishError::Invalid(format!(
            "its headers would be {} bytes, over the limit of {HEADER_BYTES}; send its topic in \
             another format than `Bare`",
            envelope.len()
        )));
    }
    let for_others = [
        ("sendoff-id", Some(entry.id())),
        ("sendoff-type", Some(entry.event_type())),
        ("sendoff-key", entry.key()),
        ("traceparent", entry.observability().traceparent()),
    ];
    let for_others = for_others.into_iter().filter_map(|(name, it)| Some((name, it?.to_owned())));
    Ok(for_others.chain([(ENVELOPE_HEADER, envelope)]).collect())
}

/// A message as a broker carries it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RawMessage {
    /// The topic that it was published to.
    pub topic: String,
    /// AMQP's `message_id`, or `Nats-Msg-Id`.
    pub id: Option<String>,
    /// The body's media type.
    pub content_type: Option<String>,
    /// The sender's headers that hold text.
    pub headers: BTreeMap<String, String>,
    /// The body.
    pub body: Bytes,
}

impl RawMessage {
    /// The entry in an envelope.
    pub fn of(entry: &Entry) -> Self {
        Self {
            topic: entry.topic().to_owned(),
            id: Some(entry.id().to_owned()),
            content_type: Some(JSON.to_owned()),
            headers: BTreeMap::new(),
            body: entry.to_envelope().into(),
        }
    }

    /// Reads the [`Format`] that the headers or the content type name, or else an envelope.
    pub fn entry(&self) -> Result<Entry, EntryError> {
        if let Some(envelope) = self.headers.get(ENVELOPE_HEADER) {
            Entry::from_parts(&self.topic, envelope.as_bytes(), Some(&self.body))
        } else if self.content_type.as_deref().is_some_and(cloud_events::is_media_type) {
            cloud_events::decode(self)
        } else {
            Entry::from_envelope(&self.topic, &self.body)
        }
    }
}

// Leaves out the body and the headers, because `Debug` ends up in logs.
impl fmt::Debug for RawMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawMessage")
            .field("topic", &self.topic)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

/// A safe id for what another producer calls `id`, which is unique only within `scope`.
fn scoped_id(scope: &str, id: &str) -> String {
    // With a slash in the scope, two different pairs could read the same.
    let readable = format!("{scope}/{id}");
    if !scope.contains('/') && crate::entry::check_name("id", &readable).is_ok() {
        return readable;
    }
    let pair = format!("{}:{readable}", scope.len());
    format!("ext-{}", uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_URL, pair.as_bytes()).simple())
}
