//! The driver-free core of sendoff: entries and their envelope, the ambient context, emitters,
//! and the follower that reads the journal.
//!
//! Applications depend on the `sendoff` crate, which re-exports what they need from here.

mod backoff;
#[cfg(feature = "conformance")]
pub mod conformance;
mod context;
mod durability;
mod emit;
pub mod entity;
mod entry;
mod error;
mod event;
mod health;
mod journal;
mod json;
mod metrics;
mod publisher;
mod sensitive;
mod settings;
mod sync;
mod text;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub mod tls;
mod topic;
mod wire;

pub use backoff::Backoff;
pub use context::{Observability, Principal};
#[cfg(feature = "http")]
pub use context::{PrincipalLayer, WithPrincipal};
pub use durability::{DurabilityMode, Durable};
pub use emit::{
    AnyConnection, AnyTransaction, BatchWriter, Commit, DirectEmitter, Emitter, FailurePolicy,
    Inline, IntoEmitter, NoopWriter, Outbox, OutboxBuilder, Token, Transaction, Writer,
    WriterEmitter,
};
pub use entry::{Entry, EntryBuilder, EntryError, StoredEntry, limits};
pub use error::{BoxError, Error};
pub use event::Event;
pub use health::{Check, Condition, Health};
pub use journal::{
    Batch, Head, Journal, Lease, Position, ReadLimit, Record, ReplaySource, Selection, Start,
    Unreadable, Wakeups,
};
pub use metrics::{Measurement, Metrics, PollPhase, RelayOutcome};
pub use publisher::{DiscardPublisher, PublishError, Publisher};
pub use sensitive::Sensitive;
pub use wire::{Encoded, Format, PlainJson, RawMessage};

/// What sendoff's own crates share. Not part of the public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::context::{Operation, fail_span, messaging_span};
    pub use crate::error::{tolerate_outage, within};
    pub use crate::health::{Probe, Running};
    pub use crate::journal::{Follower, FollowerSettings, Polled, Read, Tenure};
    pub use crate::settings::{
        check_duration, check_setting_name, ensure, tls_is_off, url_from_env,
    };
    pub use crate::sync::{gather, lock, take_ready};
    pub use crate::text::{cause_of, describe, printable};
    pub use crate::topic::{check_pattern, covers, is_pattern, overlap};
    pub use crate::wire::pack;
}
