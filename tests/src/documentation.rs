//! Compiles the code in the manual.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/brokers.md")]
mod brokers {}

#[doc = include_str!("../../docs/consuming.md")]
mod consuming {}

#[doc = include_str!("../../docs/getting-started.md")]
mod getting_started {}

#[doc = include_str!("../../docs/monitoring.md")]
mod monitoring {}

#[doc = include_str!("../../docs/postgres.md")]
mod postgres {}

#[doc = include_str!("../../docs/projections.md")]
mod projections {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/operating.md")]
mod operating {}

#[doc = include_str!("../../docs/dashboard.md")]
mod dashboard {}
