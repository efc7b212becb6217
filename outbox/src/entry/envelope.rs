//! The v1 wire format.

use std::{collections::BTreeMap, io::Write, time::SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Entry, EntryError, StoredEntry, limits, rules};
use crate::json;

const COMPACT_START: &str = r#"{"schemaVersion":"v1","id":""#;

const MEMBERS: [&str; 14] = [
    "schemaVersion",
    "id",
    "aggregateId",
    "aggregateType",
    "eventType",
    "eventVersion",
    "topic",
    "payload",
    "payloadContentType",
    "metadata",
    "observability",
    "principal",
    "occurredAt",
    "createdAt",
];

impl Entry {
    /// The entry as a v1 envelope, with the payload's bytes unchanged.
    pub fn to_envelope(&self) -> Vec<u8> {
        let mut envelope = Vec::with_capacity(self.payload().len() + 384);
        self.append_envelope(&mut envelope);
        envelope
    }

    pub(crate) fn append_envelope(&self, out: &mut Vec<u8>) {
        match self.content_type() {
            None => self.append_around(out, self.payload()),
            Some(_) => self.append_around(
                out,
                format!("\"{}\"", BASE64_STANDARD.encode(self.payload())).as_bytes(),
            ),
        }
    }

    pub(crate) fn envelope_without_payload(&self) -> String {
        let mut envelope = Vec::with_capacity(384);
        self.append_around(&mut envelope, b"null");
        String::from_utf8(envelope).expect("JSON is UTF-8")
    }

    fn append_around(&self, out: &mut Vec<u8>, payload: &[u8]) {
        self.write_envelope(out, payload)
            .expect("a valid entry serialises, and a Vec takes any bytes");
    }

    // Written by hand because serde would parse the payload again and trim its whitespace.
    fn write_envelope(&self, out: &mut Vec<u8>, payload: &[u8]) -> Result<(), crate::BoxError> {
        fn member(out: &mut Vec<u8>, start: &str, value: impl Serialize) -> serde_json::Result<()> {
            out.extend_from_slice(start.as_bytes());
            serde_json::to_writer(out, &value)
        }

        write!(out, r#"{COMPACT_START}{}""#, self.id())?;
        if let Some(key) = self.key() {
            member(out, r#","aggregateId":"#, key)?;
        }
        if let Some(aggregate_type) = self.aggregate_type() {
            member(out, r#","aggregateType":"#, aggregate_type)?;
        }
        member(out, r#","eventType":"#, self.event_type())?;
        if self.version() > 1 {
            member(out, r#","eventVersion":"#, self.version())?;
        }
        member(out, r#","topic":"#, self.topic())?;
        out.extend_from_slice(br#","payload":"#);
        out.extend_from_slice(payload);
        if let Some(content_type) = self.content_type() {
            member(out, r#","payloadContentType":"#, content_type)?;
        }
        if !self.metadata().is_empty() {
            member(out, r#","metadata":"#, self.metadata())?;
        }
        member(out, r#","observability":"#, self.observability())?;
        member(out, r#","principal":"#, self.principal())?;
        let occurred_at = Timestamp::try_from(self.occurred_at())?;
        let created_at = Timestamp::try_from(self.created_at())?;
        Ok(write!(out, r#","occurredAt":"{occurred_at}","createdAt":"{created_at}"}}"#)?)
    }

    /// Decodes a v1 envelope. One that names no topic gets `topic`, the one that it arrived on,
    /// or its event type if that is empty.
    pub fn from_envelope(topic: &str, envelope: &[u8]) -> Result<Self, EntryError> {
        Self::from_parts(topic, envelope, None)
    }

    /// Like [`from_envelope`](Self::from_envelope), for a payload that may have travelled `apart`.
    pub(crate) fn from_parts(
        topic: &str,
        envelope: &[u8],
        apart: Option<&[u8]>,
    ) -> Result<Self, EntryError> {
        rules::check_length("envelope", envelope.len(), limits::ENVELOPE)?;
        let envelope =
            str::from_utf8(envelope).map_err(|error| EntryError::Envelope(error.to_string()))?;
        let [
            schema_version,
            id,
            key,
            aggregate_type,
            event_type,
            version,
            own_topic,
            payload,
            content_type,
            metadata,
            observability,
            principal,
            occurred_at,
            created_at,
        ] = Member::all_of(envelope)?;

        if !schema_version.text().is_ok_and(|version| version.as_deref() == Some("v1")) {
            return Err(EntryError::SchemaVersion);
        }
        let occurred_at = occurred_at.time()?.ok_or_else(|| occurred_at.missing())?;
        let metadata: BTreeMap<String, Option<String>> = metadata.read()?.unwrap_or_default();
        let content_type = content_type.text()?;
        let payload = match (apart, payload.json, &content_type) {
            (Some(bytes), _, None) => rules::check_json(bytes).map(|()| bytes.to_vec())?,
            (Some(bytes), _, Some(_)) => bytes.to_vec(),
            (None, None, _) => return Err(payload.missing()),
            (None, Some(_), Some(_)) => BASE64_STANDARD
                .decode(payload.text()?.unwrap_or_default())
                .map_err(|_| payload.error("is not base64"))?,
            // In a compact envelope, whitespace around the payload can only be the payload's own.
            (None, Some(json), None) if envelope.starts_with(COMPACT_START) => {
                span_in(envelope, json.get()).into()
            }
            (None, Some(json), None) => json.get().into(),
        };
        Self::with_parsed_payload(StoredEntry {
            id: id.text()?.ok_or_else(|| id.missing())?,
            event_type: event_type.text()?.ok_or_else(|| event_type.missing())?,
            version: version.read()?.unwrap_or(1),
            topic: own_topic.text()?.or_else(|| (!topic.is_empty()).then(|| topic.to_owned())),
            key: key.text()?,
            aggregate_type: aggregate_type.text()?,
            payload,
            content_type,
            metadata: metadata.into_iter().map(|(k, v)| (k, v.unwrap_or_default())).collect(),
            principal: principal.read()?.unwrap_or_default(),
            observability: observability.read()?.unwrap_or_default(),
            occurred_at,
            created_at: created_at.time()?.unwrap_or(occurred_at),
            is_ingested: false,
        })
    }
}

/// A value that lies in `document`, with the whitespace around it.
pub(crate) fn span_in<'a>(document: &'a str, value: &'a str) -> &'a str {
    let start = value.as_ptr().addr() - document.as_ptr().addr();
    let before = document[..start].trim_ascii_end();
    let after = document[start + value.len()..].trim_ascii_start();
    &document[before.len()..document.len() - after.len()]
}

struct Member<'a> {
    name: &'static str,
    json: Option<&'a RawValue>,
}

impl<'a> Member<'a> {
    fn all_of(envelope: &'a str) -> Result<[Self; MEMBERS.len()], EntryError> {
        let mut reader = serde_json::Deserializer::from_str(envelope);
        let values = json::members(&mut reader, &MEMBERS)
            .and_then(|values| reader.end().map(|()| values))
            .map_err(|error| EntryError::Envelope(json::redact(&error)))?;
        Ok(std::array::from_fn(|index| Self { name: MEMBERS[index], json: values[index] }))
    }

    fn read<T: Deserialize<'a>>(&self) -> Result<Option<T>, EntryError> {
        let value = self.json.map(|json| serde_json::from_str(json.get())).transpose();
        value.map_err(|error| self.error(&format!("is invalid: {}", json::redact(&error))))
    }

    /// An empty string means absent.
    fn text(&self) -> Result<Option<String>, EntryError> {
        Ok(self.read::<String>()?.filter(|text| !text.is_empty()))
    }

    /// Go's zero time means absent.
    fn time(&self) -> Result<Option<SystemTime>, EntryError> {
        let Some(text) = self.read::<String>()? else { return Ok(None) };
        let time: Timestamp = text.parse().map_err(|_| self.error("is not an RFC 3339 time"))?;
        let is_zero_time =
            time.signum() < 0 && time.as_duration().unsigned_abs() == rules::ZERO_TIME_AGE;
        let time = (!is_zero_time).then(|| time.try_into()).transpose();
        time.map_err(|_| self.error("is out of this platform's range"))
    }

    fn missing(&self) -> EntryError {
        self.error("is missing")
    }

    fn error(&self, problem: &str) -> EntryError {
        EntryError::Envelope(format!("`{}` {problem}", self.name))
    }
}
