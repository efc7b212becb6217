//! sendoff's journal in PostgreSQL 14 or later, and the transactions that can write to it.
//!
//! Applications reach this crate as `sendoff::postgres`.

mod append;
mod connection;
mod drivers;
mod errors;
mod hints;
mod journal;
mod migrate;
mod relay_store;
mod rows;
mod schema;
mod store;

pub use store::{Postgres, PostgresBuilder};
