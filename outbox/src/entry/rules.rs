use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::de::IgnoredAny;

use super::{EntryError, StoredEntry, limits};
use crate::json;

/// How long before the Unix epoch 0001-01-01 began, which Go reads as "no time".
pub(super) const ZERO_TIME_AGE: Duration = Duration::from_secs(62_135_596_800);
/// How long after the Unix epoch 9999-01-01 begins.
const END_OF_TIME: Duration = Duration::from_secs(253_370_764_800);

pub(super) fn check_fields(fields: &StoredEntry) -> Result<(), EntryError> {
    check_name("id", &fields.id)?;
    check_name("event type", &fields.event_type)?;
    if let Some(topic) = &fields.topic {
        check_name("topic", topic)?;
    }
    if let Some(key) = &fields.key {
        check_text("key", key)?;
    }
    if let Some(aggregate_type) = &fields.aggregate_type {
        check_safe_id("aggregate type", aggregate_type)?;
    }
    let storable = (1..=i32::MAX as u32).contains(&fields.version);
    require(storable, "version", "must be from 1 to 2147483647")?;
    check_length("payload", fields.payload.len(), limits::PAYLOAD)?;
    if let Some(content_type) = &fields.content_type {
        check_length("content type", content_type.len(), limits::NAME)?;
        check_text("content type", content_type)?;
    }
    let is_null = fields.content_type.is_none() && fields.payload.trim_ascii() == b"null";
    require(!is_null, "payload", "must not be `null`; for an event without data, send `{}`")?;
    check_metadata(&fields.metadata)?;
    check_time("occurred-at time", fields.occurred_at)?;
    check_time("created-at time", fields.created_at)
}

pub(super) fn check_json(payload: &[u8]) -> Result<(), EntryError> {
    check_length("payload", payload.len(), limits::PAYLOAD)?;
    let text = str::from_utf8(payload).map_err(|error| EntryError::NotJson(error.to_string()))?;
    serde_json::from_str::<IgnoredAny>(text)
        .map(drop)
        .map_err(|error| EntryError::NotJson(json::redact(&error)))
}

/// A safe id that is short enough for a broker to route by.
pub(crate) fn check_name(field: &'static str, name: &str) -> Result<(), EntryError> {
    check_length(field, name.len(), limits::NAME)?;
    check_safe_id(field, name)
}

/// Text that needs no escaping in a log line, a routing key or JSON.
pub(crate) fn check_safe_id(field: &'static str, id: &str) -> Result<(), EntryError> {
    check_filled(field, id)?;
    let safe = |byte: u8| byte.is_ascii_alphanumeric() || b"._:/-".contains(&byte);
    require(id.bytes().all(safe), field, "may hold only A-Z, a-z, 0-9 and . _ : / -")
}

/// Any printable text.
pub(crate) fn check_text(field: &'static str, text: &str) -> Result<(), EntryError> {
    check_filled(field, text)?;
    let rule = "must not hold a line break, NUL or other control character";
    require(!text.contains(char::is_control), field, rule)
}

fn check_filled(field: &'static str, text: &str) -> Result<(), EntryError> {
    check_length(field, text.len(), limits::TEXT)?;
    require(!text.is_empty(), field, "must not be empty")
}

fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<(), EntryError> {
    let (size, limit) = (metadata.len(), limits::METADATA_KEYS);
    if size > limit {
        return Err(EntryError::TooLarge { field: "metadata", size, limit, unit: "keys" });
    }
    for (key, value) in metadata {
        if let Some(reserved) = limits::RESERVED_METADATA_KEYS.iter().find(|name| *name == key) {
            return Err(EntryError::ReservedMetadata(reserved));
        }
        check_length("metadata key", key.len(), limits::TEXT)?;
        check_length("metadata value", value.len(), limits::METADATA_VALUE)?;
        require(!key.contains('\0') && !value.contains('\0'), "metadata", "must not hold NUL")?;
    }
    check_length("metadata", metadata_bytes(metadata), limits::METADATA)
}

pub(super) fn metadata_bytes(metadata: &BTreeMap<String, String>) -> usize {
    metadata.iter().map(|(key, value)| key.len() + value.len()).sum()
}

pub(super) fn check_time(field: &'static str, time: SystemTime) -> Result<(), EntryError> {
    let in_range = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after < END_OF_TIME,
        Err(before) => before.duration() < ZERO_TIME_AGE,
    };
    require(in_range, field, "must be after 0001-01-01 and before 9999-01-01")
}

pub(crate) fn check_length(
    field: &'static str,
    size: usize,
    limit: usize,
) -> Result<(), EntryError> {
    if size > limit {
        return Err(EntryError::TooLarge { field, size, limit, unit: "bytes" });
    }
    Ok(())
}

fn require(holds: bool, field: &'static str, rule: &'static str) -> Result<(), EntryError> {
    if holds { Ok(()) } else { Err(EntryError::Invalid { field, rule }) }
}
