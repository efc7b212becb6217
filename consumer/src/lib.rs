//! The consuming side of sendoff: tower layers that deduplicate, retry and dead-letter, and a
//! consumer that runs typed handlers behind them.
//!
//! Applications depend on the `sendoff` crate, which re-exports what they need from here.

mod base;
mod builder;
mod catalog;
mod claimer;
#[cfg(feature = "conformance")]
pub mod conformance;
mod consumer;
mod dispatch;
pub mod layers;
mod message;
mod middleware;
mod outcome;
mod permanent;
pub mod projection;
mod receipt;
mod router;
mod settlement;
mod subscriber;
mod turn;

pub use base::{ConsumerBase, ConsumerBaseBuilder};
pub use builder::ConsumerBuilder;
pub use catalog::Catalog;
pub use claimer::{Claim, Claimer, Ticket};
pub use consumer::{Consumer, ConsumerHandle};
pub use layers::claim::ClaimPolicy;
pub use message::Message;
pub use middleware::{HandlerService, Middleware};
pub use outcome::{Cause, DeliveryOutcome, Disposition, Reason};
pub use permanent::{Permanent, PermanentError};
pub use settlement::{Settled, SettlementResult};
pub use subscriber::{Acker, DeadLetter, Deliveries, Delivery, Subscriber, Subscription};
