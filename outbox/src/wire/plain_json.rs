use std::{collections::BTreeMap, fmt, sync::Arc, time::SystemTime};

use serde_json::Value;

use super::{RawMessage, scoped_id};
use crate::{
    Entry, EntryError, Observability, Principal, StoredEntry, entry::check_length, json, limits,
};

type Field = Arc<dyn Fn(&RawMessage, &Value) -> Option<String> + Send + Sync>;

/// How to read messages whose whole body is a JSON payload, from a producer that is not sendoff.
///
/// The entry's id is `<event type>/<the message's id>`, so that two types may use the same ids. The
/// message's own is in the metadata, as `source_id`.
#[derive(Clone)]
#[must_use]
pub struct PlainJson {
    id: Field,
    key: Field,
    event_type: Field,
}

impl Default for PlainJson {
    fn default() -> Self {
        Self {
            id: Arc::new(|message, _| message.id.clone()),
            key: Arc::new(|_, _| None),
            event_type: Arc::new(|message, _| Some(message.topic.clone())),
        }
    }
}

impl PlainJson {
    /// Takes the id from the broker's message id, and the event type from the topic.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the id from the string or whole number at a JSON pointer, such as `/event/id`.
    pub fn id_at(self, pointer: &'static str) -> Self {
        self.id_from(move |_, body| text_at(body, pointer))
    }

    /// Computes the id. It must be the same for each copy of a message, and differ between messages.
    pub fn id_from(
        self,
        id: impl Fn(&RawMessage, &Value) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { id: Arc::new(id), ..self }
    }

    /// Takes the key, which orders messages, from a JSON pointer.
    pub fn key_at(self, pointer: &'static str) -> Self {
        Self { key: Arc::new(move |_, body| text_at(body, pointer)), ..self }
    }

    /// Takes the event type from a JSON pointer.
    pub fn event_type_at(self, pointer: &'static str) -> Self {
        Self { event_type: Arc::new(move |_, body| text_at(body, pointer)), ..self }
    }

    /// Reads a message.
    pub fn entry(&self, message: &RawMessage) -> Result<Entry, EntryError> {
        let malformed = |problem: &str| EntryError::Message {
            format: "plain JSON with an id",
            problem: problem.to_owned(),
        };
        check_length("payload", message.body.len(), limits::PAYLOAD)?;
        let body = serde_json::from_slice(&message.body);
        let body = body.map_err(|error| malformed(&json::redact(&error)))?;
        let id = (self.id)(message, &body)
            .filter(|id| !id.is_empty())
            .ok_or_else(|| malformed("it has no id; say where it is with `PlainJson::id_at`"))?;
        let event_type =
            (self.event_type)(message, &body).ok_or_else(|| malformed("it has no event type"))?;
        let (now, trace) = (SystemTime::now(), message.headers.get("traceparent"));
        Entry::try_from(StoredEntry {
            id: scoped_id(&event_type, &id),
            event_type,
            version: 1,
            topic: Some(message.topic.clone()).filter(|topic| !topic.is_empty()),
            key: (self.key)(message, &body),
            aggregate_type: None,
            payload: message.body.to_vec(),
            content_type: None,
            metadata: BTreeMap::from([("source_id".to_owned(), id)]),
            principal: Principal::default(),
            observability: Observability::new().continuing(trace.map(String::as_str)),
            occurred_at: now,
            created_at: now,
            is_ingested: false,
        })
    }
}

fn text_at(body: &Value, pointer: &str) -> Option<String> {
    match body.pointer(pointer)? {
        Value::String(text) => Some(text.clone()),
        // Two different numbers may read as the same float.
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => None,
    }
}

impl fmt::Debug for PlainJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlainJson").finish_non_exhaustive()
    }
}
