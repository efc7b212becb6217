use sendoff_outbox::{Commit, Entry, Error, Transaction};
use tokio_postgres::types::{ToSql, Type};

use crate::{Postgres, append::Arguments, errors::from_tokio_postgres};

fn params<'a>(arguments: &'a Arguments<'_>) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    match arguments {
        Arguments::One { texts, version, payload } => (texts.iter())
            .map(|text| (text as _, Type::TEXT))
            .chain([(version as _, Type::INT4), (payload as _, Type::BYTEA)])
            .collect(),
        Arguments::Many { texts, versions, payloads } => (texts.iter())
            .map(|texts| (texts as _, Type::TEXT_ARRAY))
            .chain([(versions as _, Type::INT4_ARRAY), (payloads as _, Type::BYTEA_ARRAY)])
            .collect(),
    }
}

/// For code that shares its transaction by reference: pass `&mut &tx`.
impl Transaction<Postgres> for &tokio_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        let (sql, arguments) = store.0.statements.bind(entries, false)?;
        let written = self.execute_typed(sql, &params(&arguments)).await;
        written.map(drop).map_err(|error| from_tokio_postgres(&store.0.connections.schema, error))
    }
}

impl Transaction<Postgres> for tokio_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        (&*self).append(store, entries).await
    }
}

impl Commit<Postgres> for tokio_postgres::Transaction<'_> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}

impl Transaction<Postgres> for deadpool_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        if self.statement_cache.size() == 0 {
            return (**self).append(store, entries).await;
        }
        let (sql, arguments) = store.0.statements.bind(entries, true)?;
        let (values, types): (Vec<_>, Vec<_>) = params(&arguments).into_iter().unzip();
        let write =
            async { self.execute(&self.prepare_typed_cached(sql, &types).await?, &values).await };
        write
            .await
            .map(drop)
            .map_err(|error| from_tokio_postgres(&store.0.connections.schema, error))
    }
}

impl Commit<Postgres> for deadpool_postgres::Transaction<'_> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}
