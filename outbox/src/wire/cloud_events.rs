//! CloudEvents 1.0, in structured JSON.

use std::{collections::BTreeMap, time::SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{JSON, RawMessage, scoped_id};
use crate::{
    Entry, EntryError, Observability, Principal, StoredEntry,
    entry::{check_length, span_in},
    json, limits,
};

pub(super) const MEDIA_TYPE: &str = "application/cloudevents+json";

/// `data` is written by hand, to keep its bytes.
#[derive(Serialize, Deserialize)]
struct Event<'a> {
    specversion: String,
    id: String,
    source: String,
    #[serde(rename = "type")]
    event_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitionkey: Option<String>,
    time: Option<String>,
    datacontenttype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<String>,
    sendoffenvelope: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_base64: Option<String>,
    #[serde(borrow, skip_serializing)]
    data: Option<&'a RawValue>,
}

pub(super) fn is_media_type(content_type: &str) -> bool {
    essence(content_type).eq_ignore_ascii_case(MEDIA_TYPE)
}

fn essence(content_type: &str) -> &str {
    content_type.split(';').next().unwrap_or_default().trim()
}

pub(super) fn encode(entry: &Entry, source: &str) -> Vec<u8> {
    let event = Event {
        specversion: "1.0".to_owned(),
        id: entry.id().to_owned(),
        source: source.to_owned(),
        event_type: entry.event_type().to_owned(),
        subject: entry.key().map(str::to_owned),
        partitionkey: entry.key().map(str::to_owned),
        time: Timestamp::try_from(entry.occurred_at()).ok().map(|time| time.to_string()),
        datacontenttype: Some(entry.content_type().unwrap_or(JSON).to_owned()),
        traceparent: entry.observability().traceparent().map(str::to_owned),
        sendoffenvelope: Some(entry.envelope_without_payload()),
        data_base64: entry.content_type().map(|_| BASE64_STANDARD.encode(entry.payload())),
        data: None,
    };
    let mut body = serde_json::to_vec(&event).expect("strings always serialise");
    if event.data_base64.is_none() {
        body.pop();
        body.extend([br#","data":"#, entry.payload(), b"}"].concat());
    }
    body
}

pub(super) fn decode(message: &RawMessage) -> Result<Entry, EntryError> {
    let malformed = |problem| EntryError::Message { format: "a CloudEvent", problem };
    check_length("message", message.body.len(), limits::ENVELOPE)?;
    let body = str::from_utf8(&message.body).map_err(|error| malformed(error.to_string()))?;
    let event: Event<'_> =
        serde_json::from_str(body).map_err(|error| malformed(json::redact(&error)))?;
    if event.specversion != "1.0" || event.id.is_empty() {
        return Err(malformed("it needs an `id`, and `specversion` must be \"1.0\"".to_owned()));
    }
    let bytes = event.data_base64.map(|text| BASE64_STANDARD.decode(text)).transpose();
    let bytes = bytes.map_err(|_| malformed("`data_base64` is not base64".to_owned()))?;
    if let Some(envelope) = event.sendoffenvelope {
        let data = event.data.map(|data| span_in(body, data.get()).as_bytes());
        let payload = bytes.as_deref().or(data).unwrap_or_default();
        return Entry::from_parts(&message.topic, envelope.as_bytes(), Some(payload));
    }

    let time = event.time.map(|text| text.parse::<Timestamp>().ok()?.try_into().ok());
    let time = time.unwrap_or_else(|| Some(SystemTime::now()));
    let time = time.ok_or_else(|| malformed("`time` is not an RFC 3339 time".to_owned()))?;
    let content_type = bytes.as_ref().and_then(|_| {
        let named = event.datacontenttype.as_deref().unwrap_or("application/octet-stream");
        (essence(named) != JSON).then(|| named.to_owned())
    });
    Entry::try_from(StoredEntry {
        id: scoped_id(&event.source, &event.id),
        event_type: event.event_type,
        version: 1,
        topic: Some(message.topic.clone()).filter(|topic| !topic.is_empty()),
        key: event.partitionkey.or(event.subject),
        aggregate_type: None,
        payload: bytes.unwrap_or_else(|| event.data.map_or("{}", RawValue::get).into()),
        content_type,
        metadata: BTreeMap::from([
            ("source".to_owned(), event.source),
            ("source_id".to_owned(), event.id),
        ]),
        principal: Principal::default(),
        observability: Observability::new().continuing(event.traceparent.as_deref()),
        occurred_at: time,
        created_at: time,
        is_ingested: false,
    })
}
