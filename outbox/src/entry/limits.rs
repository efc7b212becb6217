//! The limits on an entry. Lengths are in bytes.

/// An id, event type or topic: the longest that AMQP carries as a message id or routing key.
pub const NAME: usize = 255;
/// A key, an aggregate type, a metadata key, and each id of the principal and the observability.
pub const TEXT: usize = 256;
/// The payload.
pub const PAYLOAD: usize = 1 << 20;
/// The number of metadata keys.
pub const METADATA_KEYS: usize = 64;
/// One metadata value.
pub const METADATA_VALUE: usize = 4096;
/// All metadata keys and values together.
pub const METADATA: usize = 1 << 16;
/// An envelope or CloudEvent. It leaves room for the largest entry with every character escaped.
pub const ENVELOPE: usize = 2 << 20;
/// The payloads and metadata of one batch.
pub const BATCH: usize = 256 << 20;

/// Metadata keys that would pass for the principal or the trace.
pub const RESERVED_METADATA_KEYS: [&str; 11] = [
    "trace_id",
    "traceparent",
    "trace_state",
    "tracestate",
    "span_id",
    "request_id",
    "correlation_id",
    "actor_id",
    "subject_id",
    "tenant_id",
    "session_id",
];
