//! The layers that [`ConsumerBase`](crate::ConsumerBase) is made of, from the outside in. Each also
//! works alone in a `ServiceBuilder`.

pub(crate) mod claim;
mod context;
mod guard;
mod retry;
mod shared;

pub use claim::{ClaimLayer, Claiming};
pub use context::{ContextLayer, InContext};
pub(crate) use guard::guard;
pub use guard::{GuardLayer, Guarded};
pub use retry::{RetryLayer, Retrying};
pub(crate) use shared::Shared;

/// Takes the service that was polled ready, and leaves a clone in its place.
fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}
