//! The suites for [`Claimer`](crate::Claimer) and [`Subscriber`](crate::Subscriber).

mod broker;
mod claimer;

pub use broker::{broker, subscriber};
pub use claimer::claimer;
