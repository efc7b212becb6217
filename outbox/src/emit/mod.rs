//! The writing side: from an event in a transaction to a store or a publisher.

mod direct;
mod emitter;
mod outbox;
mod token;
mod transaction;
mod writer;

pub use direct::{DirectEmitter, FailurePolicy};
pub use emitter::{Emitter, Inline, IntoEmitter, WriterEmitter};
pub use outbox::{Outbox, OutboxBuilder};
pub use token::Token;
pub use transaction::{AnyConnection, AnyTransaction, Commit, Transaction};
pub use writer::{BatchWriter, NoopWriter, Writer};
