//! The v1 wire format.

use std::{collections::BTreeMap, io::Write, time::SystemTime};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Entry, EntryError, StoredEntry, limits, rules};
use crate::json;

const COMPACT_START: &str = r#"{"schemaVersion":"v1","id":""#;

const MEMBERS: [&str; 13] = [
    "schemaVersion",
    "id",
    "aggregateId",
    "aggregateType",
    "eventType",
    "eventVersion",
    "topic",
    "payload",
    "metadata",
    "observability",
    "principal",
    "occurredAt",
    "createdAt",
];

impl Entry {
    /// The entry as a v1 envelope, with the payload's bytes unchanged.
    pub fn to_envelope(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.size() + 384);
        self.write_envelope(&mut out).expect("a valid entry serialises, and a Vec takes any bytes");
        out
    }

    // Written by hand because serde would parse the payload again and trim its whitespace.
    fn write_envelope(&self, out: &mut Vec<u8>) -> Result<(), crate::BoxError> {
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
        out.extend_from_slice(self.payload());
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
        let payload = payload.json.ok_or_else(|| payload.missing())?;
        Self::with_json_payload(StoredEntry {
            id: id.text()?.ok_or_else(|| id.missing())?,
            event_type: event_type.text()?.ok_or_else(|| event_type.missing())?,
            version: version.read()?.unwrap_or(1),
            topic: own_topic.text()?.or_else(|| (!topic.is_empty()).then(|| topic.to_owned())),
            key: key.text()?,
            aggregate_type: aggregate_type.text()?,
            payload: payload_as_written(envelope, payload.get()).into(),
            metadata: metadata.into_iter().map(|(k, v)| (k, v.unwrap_or_default())).collect(),
            principal: principal.read()?.unwrap_or_default(),
            observability: observability.read()?.unwrap_or_default(),
            occurred_at,
            created_at: created_at.time()?.unwrap_or(occurred_at),
        })
    }
}

/// In a compact envelope, whitespace around the payload can only be the payload's own.
fn payload_as_written<'a>(envelope: &'a str, payload: &'a str) -> &'a str {
    if !envelope.starts_with(COMPACT_START) {
        return payload;
    }
    let start = payload.as_ptr().addr() - envelope.as_ptr().addr();
    let before = envelope[..start].trim_ascii_end();
    let after = envelope[start + payload.len()..].trim_ascii_start();
    &envelope[before.len()..envelope.len() - after.len()]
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
