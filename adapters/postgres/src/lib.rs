//! sendoff's journal in PostgreSQL 15 or later, and the transactions that can write to it.
//!
//! Applications reach this crate as `sendoff::postgres`.

mod append;
mod checkpoint_store;
mod connection;
mod drivers;
mod errors;
mod hints;
mod journal;
mod migrate;
mod projection_states;
mod relay_store;
mod rows;
mod schema;
mod store;

#[cfg(feature = "sqlx")]
pub use drivers::Sqlx;
pub use drivers::{PgDriver, TokioPostgres};
pub use store::{Postgres, PostgresBuilder};
