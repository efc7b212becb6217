use std::ops::DerefMut;

use async_trait::async_trait;
use sendoff_consumer::projection::{Database, Driver, ExclusiveDriver, Session, Tx};
use sendoff_outbox::{AnyConnection, BoxError, Commit, Entry, Error, internal::within};
use sqlx::{
    AssertSqlSafe, Connection, Encode, Executor, PgConnection, PgPool, Type,
    encode::IsNull,
    postgres::{PgArgumentBuffer, PgDatabaseError, PgTypeInfo, types::Oid},
};

use super::{
    BEGIN, CHECKED_COMMIT, Execute, POOL_DEADLINE, PgDriver, begin_with_patience, transactions,
};
use crate::{
    Postgres,
    append::{Argument, Binding, Call},
    errors::{ServerError, classify, classify_any},
};

impl Type<sqlx::Postgres> for Argument {
    // Never sent: `produces` names each argument's own type.
    fn type_info() -> PgTypeInfo {
        <[u8] as Type<sqlx::Postgres>>::type_info()
    }
}

impl Encode<'_, sqlx::Postgres> for Argument {
    fn encode_by_ref(&self, out: &mut PgArgumentBuffer) -> Result<IsNull, BoxError> {
        Encode::<sqlx::Postgres>::encode(self.bytes.as_deref(), out)
    }

    fn produces(&self) -> Option<PgTypeInfo> {
        Some(PgTypeInfo::with_oid(Oid(self.kind.oid())))
    }
}

transactions!(sqlx::Transaction<'_, sqlx::Postgres>, Tx<'_, Sqlx>);

impl<T: DerefMut<Target = PgConnection> + Send + Connected> Execute for T {
    fn binding(&self) -> Binding {
        if self.cached_statements_size() > 0 { Binding::Named } else { Binding::Unnamed }
    }

    async fn execute_call(&mut self, store: &Postgres, call: Call<'_>) -> Result<u64, Error> {
        let query = sqlx::query(AssertSqlSafe(call.sql.clone()));
        let query = query.persistent(self.binding() == Binding::Named);
        let query = call.arguments.into_iter().fold(query, |query, argument| query.bind(argument));
        let done = query.execute(&mut **self).await;
        done.map(|done| done.rows_affected()).map_err(|error| from_sqlx(store, error))
    }

    fn any_connection(&mut self) -> Option<AnyConnection<'_>> {
        Some(AnyConnection::Exclusive(&mut **self))
    }
}

/// The types that lend sqlx's connection while it is in a transaction.
trait Connected {}
impl Connected for sqlx::Transaction<'_, sqlx::Postgres> {}
impl Connected for Tx<'_, Sqlx> {}

pub(super) fn server(error: &sqlx::Error) -> Option<ServerError> {
    let error: &PgDatabaseError = error.as_database_error()?.try_downcast_ref()?;
    Some(ServerError {
        code: error.code().to_owned(),
        message: error.message().to_owned(),
        hint: error.hint().map(str::to_owned),
        constraint: error.constraint().map(str::to_owned),
    })
}

fn from_sqlx(store: &Postgres, error: sqlx::Error) -> Error {
    classify(&store.0.connections.schema, server(&error), error.into())
}

impl Commit<Postgres> for sqlx::Transaction<'_, sqlx::Postgres> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}

/// The driver of handlers whose `Tx` is an `sqlx::PgConnection`. Their pool is a `PgPool`.
#[derive(Debug)]
pub struct Sqlx;

impl Driver for Sqlx {
    type Connection = PgConnection;
}

impl ExclusiveDriver for Sqlx {}

impl PgDriver for Sqlx {
    async fn query(
        store: &Postgres,
        mut tx: Tx<'_, Self>,
        sql: &str,
        params: &[Option<&str>],
    ) -> Result<Option<String>, Error> {
        let query = sqlx::query_scalar::<_, Option<String>>(AssertSqlSafe(sql)).persistent(false);
        let values =
            params.iter().fold(query, |query, param| query.bind(*param)).fetch_all(&mut *tx).await;
        Ok(values.map_err(|error| from_sqlx(store, error))?.pop().flatten())
    }

    async fn ingest(
        store: &Postgres,
        mut tx: Tx<'_, Self>,
        entries: &[Entry],
    ) -> Result<(), Error> {
        tx.execute_call(store, store.0.statements.ingest(entries)?).await.map(drop)
    }
}

async fn begin(
    pool: &PgPool,
    statement: String,
) -> Result<sqlx::Transaction<'static, sqlx::Postgres>, Error> {
    let begin = async {
        PgPool::begin_with(pool, AssertSqlSafe(statement))
            .await
            .map_err(|error| Error::unreachable("PostgreSQL", error))
    };
    within(POOL_DEADLINE, "PostgreSQL", begin).await
}

async fn answer<T>(call: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    let call = async { call.await.map_err(|error| classify_any(server(&error), error.into())) };
    within(POOL_DEADLINE, "PostgreSQL", call).await
}

#[async_trait]
impl Database<Sqlx> for PgPool {
    async fn begin(&self) -> Result<Box<dyn Session<Sqlx>>, Error> {
        Ok(Box::new(begin(self, BEGIN.to_owned()).await?))
    }

    async fn begin_with(
        &self,
        statement: &str,
        params: &[String],
        patience: std::time::Duration,
    ) -> Result<(Box<dyn Session<Sqlx>>, u64), Error> {
        let mut tx = begin(self, begin_with_patience(patience)).await?;
        let query =
            sqlx::query(AssertSqlSafe(statement)).persistent(tx.binding() == Binding::Named);
        let query = params.iter().fold(query, |query, param| query.bind(param));
        let done = answer(query.execute(&mut *tx)).await?;
        Ok((Box::new(tx), done.rows_affected()))
    }
}

#[async_trait]
impl Session<Sqlx> for sqlx::Transaction<'static, sqlx::Postgres> {
    fn tx(&mut self) -> Tx<'_, Sqlx> {
        Tx::exclusive(&mut **self)
    }

    async fn commit(self: Box<Self>) -> Result<(), Error> {
        within(POOL_DEADLINE, "PostgreSQL", Commit::commit(*self)).await
    }

    async fn commit_checked(mut self: Box<Self>) -> Result<(), Error> {
        // sqlx ends the empty transaction that this leaves, with the check that its pool makes anyway.
        answer(self.execute(AssertSqlSafe(format!("{CHECKED_COMMIT} AND CHAIN")))).await.map(drop)
    }
}
