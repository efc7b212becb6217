use std::fmt;

/// Why an entry could not be built or decoded. The text never quotes the offending value.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EntryError {
    /// A field is over its limit.
    #[error("the {field} is {size} {unit}, over the limit of {limit}; make it smaller")]
    TooLarge {
        /// Which field.
        field: &'static str,
        /// Its size.
        size: usize,
        /// The most that is allowed.
        limit: usize,
        /// What is counted.
        unit: &'static str,
    },

    /// A field breaks a rule.
    #[error("the {field} {rule}")]
    Invalid {
        /// Which field.
        field: &'static str,
        /// What it must be.
        rule: &'static str,
    },

    /// A metadata key would pass for the principal or the trace.
    #[error(
        "the metadata key `{0}` is reserved; the principal and the trace come from \
         `Principal::scope`, `Observability::scope` and the current span"
    )]
    ReservedMetadata(&'static str),

    /// The payload is not JSON, or the event could not be serialised.
    #[error("the payload must be one JSON value: {0}")]
    NotJson(String),

    /// The message is not an envelope.
    #[error("the message is not a v1 envelope: {0}")]
    Envelope(String),

    /// The message is not in another format that it should be in.
    #[error("the message is not {format}: {problem}")]
    Message {
        /// The format.
        format: &'static str,
        /// What is wrong.
        problem: String,
    },

    /// The envelope's `schemaVersion` is missing or not `v1`.
    #[error("the message's `schemaVersion` must be \"v1\"")]
    SchemaVersion,

    /// The payload does not have the shape of the requested type.
    #[error("the payload is not a `{target}`: {reason}")]
    Decode {
        /// The Rust type.
        target: &'static str,
        /// What did not fit, and where.
        reason: String,
    },
}

// `main` and `unwrap` print `Debug`, and whoever reads that needs the remedy too.
impl fmt::Debug for EntryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
