//! The layers that [`ConsumerBase`](crate::ConsumerBase) is made of, from the outside in. Each also
//! works alone in a `ServiceBuilder`.

pub(crate) mod claim;
mod context;
mod guard;
mod retry;
mod shared;

pub use claim::{ClaimLayer, Claiming};
pub use context::{ContextLayer, InContext};
pub use guard::{GuardLayer, Guarded};
pub(crate) use guard::{caught, guard};
pub use retry::{RetryLayer, Retrying};
pub(crate) use retry::{RuleBook, Rules, Waits};
pub(crate) use shared::Shared;
