//! The transactions of each supported driver.
//!
//! A named statement is faster but breaks behind some poolers, so ours is named only on a connection
//! whose owner already caches named statements.

#[cfg(feature = "sqlx")]
mod sqlx;
mod tokio_postgres;

use sendoff_consumer::projection::{Driver, Tx};
use sendoff_outbox::Error;

#[cfg(feature = "sqlx")]
pub use self::sqlx::Sqlx;
pub use self::tokio_postgres::TokioPostgres;
use crate::Postgres;

/// A driver that projections on [`Postgres`] can write with.
pub trait PgDriver: Driver + Sized {
    /// Runs one unnamed statement with text parameters, and returns its first value.
    #[doc(hidden)]
    fn query(
        store: &Postgres,
        tx: Tx<'_, Self>,
        sql: &str,
        params: &[Option<&str>],
    ) -> impl Future<Output = Result<Option<String>, Error>> + Send;
}

const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
/// For the application's pool, which may have no deadlines of its own.
const POOL_DEADLINE: std::time::Duration = std::time::Duration::from_secs(30);
