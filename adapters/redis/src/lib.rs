//! Consumers' claims in Redis.
//!
//! Applications reach this crate as `sendoff::redis`.

mod batcher;
mod claimer;
mod link;

pub use claimer::{RedisClaimer, RedisClaimerBuilder};
