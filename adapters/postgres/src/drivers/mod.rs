//! The transactions of each supported driver.
//!
//! A named statement is faster but breaks behind some poolers, so ours is named only on a connection
//! whose owner already caches named statements.

#[cfg(feature = "diesel-async")]
mod diesel_async;
mod pipelined;
#[cfg(feature = "sea-orm")]
mod sea_orm;
#[cfg(feature = "sqlx")]
mod sqlx;
mod tokio_postgres;

use sendoff_consumer::projection::{Driver, Tx};
use sendoff_outbox::{AnyConnection, Entry, Error};

pub use self::pipelined::{Pipelined, PipelinedClient};
#[cfg(feature = "sqlx")]
pub use self::sqlx::Sqlx;
pub use self::tokio_postgres::{PrepareCached, TokioPostgres};
use crate::{
    Postgres,
    append::{Binding, Call},
};

/// A driver that projections and the inbox's handlers can write with.
pub trait PgDriver: Driver + Sized {
    /// Runs one unnamed statement with text parameters, and returns its first value.
    #[doc(hidden)]
    fn query(
        store: &Postgres,
        tx: Tx<'_, Self>,
        sql: &str,
        params: &[Option<&str>],
    ) -> impl Future<Output = Result<Option<String>, Error>> + Send;

    #[doc(hidden)]
    fn ingest(
        store: &Postgres,
        tx: Tx<'_, Self>,
        entries: &[Entry],
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// What sendoff needs of a caller's transaction.
trait Execute {
    fn binding(&self) -> Binding;

    /// Returns the number of rows that it changed.
    fn execute_call(
        &mut self,
        store: &Postgres,
        call: Call<'_>,
    ) -> impl Future<Output = Result<u64, Error>> + Send;

    fn any_connection(&mut self) -> Option<AnyConnection<'_>> {
        None
    }
}

/// Implements `Transaction` for types that [`Execute`], as the orphan rule allows no blanket impl.
macro_rules! transactions {
    ($($(#[$doc:meta])* $transaction:ty),* $(,)?) => {$(
        $(#[$doc])*
        impl sendoff_outbox::Transaction<Postgres> for $transaction {
            async fn append(&mut self, store: &Postgres, entries: &[sendoff_outbox::Entry]) -> Result<(), Error> {
                let call = store.0.statements.append(entries, self.binding())?;
                self.execute_call(store, call).await.map(drop)
            }

            async fn cancel(&mut self, store: &Postgres, id: &str) -> Result<bool, Error> {
                Ok(self.execute_call(store, store.0.statements.cancel(id)).await? > 0)
            }

            fn connection(&mut self) -> Option<sendoff_outbox::AnyConnection<'_>> {
                self.any_connection()
            }
        }
    )*};
}
use transactions;

const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
/// A bare `COMMIT` of an aborted transaction reports no error, where any other statement does. This
/// one needs no plan, and does only what the commit would.
const CHECKED_COMMIT: &str = "SET CONSTRAINTS ALL IMMEDIATE; COMMIT";
/// For the application's pool, which may have no deadlines of its own.
const POOL_DEADLINE: std::time::Duration = std::time::Duration::from_secs(30);

fn begin_with_patience(patience: std::time::Duration) -> String {
    let millis = patience.as_millis().clamp(1, i32::MAX as u128);
    format!("{BEGIN}; SET LOCAL idle_in_transaction_session_timeout = {millis}")
}
