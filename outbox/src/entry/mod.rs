mod builder;
mod envelope;
mod error;
pub mod limits;
mod rules;

use std::{collections::BTreeMap, fmt, sync::Arc, time::SystemTime};

use serde::de::DeserializeOwned;

pub use builder::EntryBuilder;
pub(crate) use envelope::span_in;
pub use error::EntryError;
pub(crate) use rules::{check_length, check_name, check_safe_id, check_text};

use crate::{FailurePolicy, Observability, Principal, context, json};

/// One event on its way from a transaction to its handlers. Cheap to clone, and always valid.
///
/// There are three ways to get one, and each validates: a builder such as [`Entry::builder`], a
/// broker's message, and a storage adapter's [`StoredEntry`].
#[derive(Clone, Eq)]
pub struct Entry {
    fields: Arc<StoredEntry>,
    failure_policy: Option<FailurePolicy>,
    deliver_at: Option<SystemTime>,
    attempt: u32,
}

/// How an entry travels is no part of what it is.
impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.fields == other.fields
    }
}

/// An entry's fields, as a storage adapter reads them back for `Entry::try_from`.
#[derive(Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "each field is described at its getter on `Entry`")]
pub struct StoredEntry {
    pub id: String,
    pub event_type: String,
    pub version: u32,
    /// `None` stands for the event type.
    pub topic: Option<String>,
    pub key: Option<String>,
    pub aggregate_type: Option<String>,
    pub payload: Vec<u8>,
    pub content_type: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub principal: Principal,
    pub observability: Observability,
    pub occurred_at: SystemTime,
    pub created_at: SystemTime,
    pub is_ingested: bool,
}

impl TryFrom<StoredEntry> for Entry {
    type Error = EntryError;

    fn try_from(fields: StoredEntry) -> Result<Self, EntryError> {
        if fields.content_type.is_none() {
            rules::check_json(&fields.payload)?;
        }
        Self::with_parsed_payload(fields)
    }
}

impl Entry {
    /// Validates all but the payload's syntax, which the caller has already parsed.
    fn with_parsed_payload(mut fields: StoredEntry) -> Result<Self, EntryError> {
        fields.topic.take_if(|topic| *topic == fields.event_type);
        rules::check_fields(&fields)?;
        Ok(Self { fields: Arc::new(fields), failure_policy: None, deliver_at: None, attempt: 1 })
    }

    /// The entry's identity, by which consumers deduplicate.
    pub fn id(&self) -> &str {
        &self.fields.id
    }

    /// What happened, such as `order.placed`.
    pub fn event_type(&self) -> &str {
        &self.fields.event_type
    }

    /// The version of the payload's shape, from 1.
    pub fn version(&self) -> u32 {
        self.fields.version
    }

    /// Where the entry is published: its own topic, or else its event type.
    pub fn topic(&self) -> &str {
        self.fields.topic.as_deref().unwrap_or(&self.fields.event_type)
    }

    /// The aggregate's id, which is the unit of ordering.
    pub fn key(&self) -> Option<&str> {
        self.fields.key.as_deref()
    }

    /// The kind of thing that the key names.
    pub fn aggregate_type(&self) -> Option<&str> {
        self.fields.aggregate_type.as_deref()
    }

    /// The payload, byte for byte as it was emitted.
    pub fn payload(&self) -> &[u8] {
        &self.fields.payload
    }

    /// The payload's media type, unless it is JSON.
    pub fn content_type(&self) -> Option<&str> {
        self.fields.content_type.as_deref()
    }

    /// Reads a JSON payload as a `T`. An error never quotes the payload.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, EntryError> {
        serde_json::from_slice(self.payload()).map_err(|error| EntryError::Decode {
            target: std::any::type_name::<T>(),
            reason: json::redact(&error),
        })
    }

    /// The same entry with a later version's payload, as an upcaster makes it.
    #[doc(hidden)]
    pub fn upcast(&self, version: u32, payload: Vec<u8>) -> Result<Self, EntryError> {
        let lifted = Self::try_from(StoredEntry { version, payload, ..(*self.fields).clone() })?;
        Ok(lifted.on_attempt(self.attempt))
    }

    /// The application's own labels.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.fields.metadata
    }

    /// Who caused the event.
    pub fn principal(&self) -> &Principal {
        &self.fields.principal
    }

    /// The trace and the request in which the event was emitted.
    pub fn observability(&self) -> &Observability {
        &self.fields.observability
    }

    /// When the event happened in the domain.
    pub fn occurred_at(&self) -> SystemTime {
        self.fields.occurred_at
    }

    /// When the entry was built.
    pub fn created_at(&self) -> SystemTime {
        self.fields.created_at
    }

    /// Whether it came into the local journal from another service, so that no relay sends it on.
    pub fn is_ingested(&self) -> bool {
        self.fields.is_ingested
    }

    /// When a scheduled entry is due. Only an entry that has not been stored yet has it.
    pub fn deliver_at(&self) -> Option<SystemTime> {
        self.deliver_at
    }

    /// Which call of its handler this is, from 1, counted across replicas and restarts.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The same entry, for that call of its handler.
    #[must_use]
    pub fn on_attempt(self, attempt: u32) -> Self {
        Self { attempt: attempt.max(1), ..self }
    }

    /// Overrides the policy of a [`DirectEmitter`](crate::DirectEmitter). It is never stored or sent.
    pub fn failure_policy(&self) -> Option<FailurePolicy> {
        self.failure_policy
    }

    /// The bytes of payload and metadata, which is what batches are bounded by.
    pub fn size(&self) -> usize {
        self.payload().len() + rules::metadata_bytes(self.metadata())
    }

    /// Runs `future` with this entry's principal and observability in place of the ambient ones.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        context::scope_both(self.principal().clone(), self.observability().clone(), future)
    }
}

// Leaves out the payload, metadata and principal, because `Debug` ends up in logs.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("id", &self.id())
            .field("event_type", &self.event_type())
            .field("topic", &self.topic())
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}
