use sendoff_outbox::{Commit, Entry, Error, Transaction};
use sqlx::{AssertSqlSafe, Connection, postgres::PgDatabaseError};

use crate::{
    Postgres,
    append::Arguments,
    errors::{ServerError, classify},
};

impl Transaction<Postgres> for sqlx::Transaction<'_, sqlx::Postgres> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        let is_named = self.cached_statements_size() > 0;
        let (sql, arguments) = store.0.statements.bind(entries, is_named)?;
        let query = sqlx::query(AssertSqlSafe(sql.clone())).persistent(is_named);
        let query = match arguments {
            Arguments::One { texts, version, payload } => texts
                .into_iter()
                .fold(query, |query, text| query.bind(text))
                .bind(version)
                .bind(payload),
            Arguments::Many { texts, versions, payloads } => {
                let query = texts.iter().fold(query, |query, texts| {
                    query.bind(texts.iter().map(Option::as_deref).collect::<Vec<_>>())
                });
                query.bind(versions).bind(payloads)
            }
        };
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
