//! The transactions of each supported driver.

#[cfg(feature = "sqlx")]
mod sqlx;
mod tokio_postgres;
