use async_trait::async_trait;
use sendoff_consumer::projection::{Database, Driver, ExclusiveDriver, Session, Tx};
use sendoff_outbox::{
    AnyConnection, BoxError, Commit, Entry, Error, Transaction, internal::within,
};
use sqlx::{
    AssertSqlSafe, Connection, Encode, Type,
    encode::IsNull,
    postgres::{PgArgumentBuffer, PgDatabaseError, PgTypeInfo, types::Oid},
};

use super::{BEGIN, POOL_DEADLINE, PgDriver};
use crate::{
    Postgres,
    append::Argument,
    errors::{ServerError, classify},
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

impl Transaction<Postgres> for sqlx::Transaction<'_, sqlx::Postgres> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        let is_named = self.cached_statements_size() > 0;
        let (sql, arguments) = store.0.statements.bind(entries, is_named)?;
        let query = sqlx::query(AssertSqlSafe(sql.clone())).persistent(is_named);
        let query = arguments.into_iter().fold(query, |query, argument| query.bind(argument));
        query.execute(&mut **self).await.map(drop).map_err(|error| from_sqlx(store, error))
    }

    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        Some(AnyConnection::Exclusive(&mut **self))
    }
}

fn from_sqlx(store: &Postgres, error: sqlx::Error) -> Error {
    let server = error.as_database_error().and_then(|error| error.try_downcast_ref());
    let server = server.map(|error: &PgDatabaseError| ServerError {
        code: error.code().to_owned(),
        message: error.message().to_owned(),
        hint: error.hint().map(str::to_owned),
        constraint: error.constraint().map(str::to_owned),
    });
    classify(&store.0.connections.schema, server, error.into())
}

impl Commit<Postgres> for sqlx::Transaction<'_, sqlx::Postgres> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}

/// The driver of projections whose `Tx` is an `sqlx::PgConnection`. Their pool is a `PgPool`.
#[derive(Debug)]
pub struct Sqlx;

impl Driver for Sqlx {
    type Connection = sqlx::PgConnection;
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
}

#[async_trait]
impl Database<Sqlx> for sqlx::PgPool {
    async fn begin(&self) -> Result<Box<dyn Session<Sqlx>>, Error> {
        let begin = async {
            self.begin_with(BEGIN).await.map_err(|error| Error::unreachable("PostgreSQL", error))
        };
        Ok(Box::new(within(POOL_DEADLINE, "PostgreSQL", begin).await?))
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
}
