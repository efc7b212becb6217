use sendoff_outbox::{BoxError, Commit, Entry, Error, Transaction};
use sqlx::{
    AssertSqlSafe, Connection, Encode, Type,
    encode::IsNull,
    postgres::{PgArgumentBuffer, PgDatabaseError, PgTypeInfo, types::Oid},
};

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
        query.execute(&mut **self).await.map(drop).map_err(|error| {
            let server = error.as_database_error().and_then(|error| error.try_downcast_ref());
            let server = server.map(|error: &PgDatabaseError| ServerError {
                code: error.code().to_owned(),
                message: error.message().to_owned(),
                hint: error.hint().map(str::to_owned),
                constraint: error.constraint().map(str::to_owned),
            });
            classify(&store.0.connections.schema, server, error.into())
        })
    }
}

impl Commit<Postgres> for sqlx::Transaction<'_, sqlx::Postgres> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}
