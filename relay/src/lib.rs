//! The relay of sendoff: it follows the journal and publishes each entry, in key order, until the
//! broker confirms it.
//!
//! Applications depend on the `sendoff` crate, which re-exports what they need from here.

mod builder;
#[cfg(feature = "conformance")]
pub mod conformance;
mod feed;
mod handle;
mod publishing;
mod relay;
mod session;
mod state;
mod store;
mod tally;
mod upkeep;
mod window;

pub use builder::RelayBuilder;
pub use handle::RelayHandle;
pub use relay::Relay;
pub use state::{DeadEntry, Outcome, State, StateError, Status, WaitingTopic};
pub use store::{Due, DueCursor, Failure, Held, Hold, Progress, Pruned, RelayStore, Resumed};

/// What sendoff's own adapters build on. Not part of the public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::builder::{KeyWaits, RETENTION};
    pub use crate::feed::{Feed, FeedSettings, Reply};
    pub use crate::window::Answer;
}
