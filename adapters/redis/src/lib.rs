//! Consumers' claims in Redis.
//!
//! Applications reach this crate as `sendoff::redis`.

mod address;
mod claimer;
mod link;
mod runner;

pub use claimer::{RedisClaimer, RedisClaimerBuilder};
