//! The transactions of each supported driver.
//!
//! A named statement is faster but breaks behind some poolers, so ours is named only on a connection
//! whose owner already caches named statements.

#[cfg(feature = "sqlx")]
mod sqlx;
mod tokio_postgres;
