use sendoff_outbox::{Commit, Entry, Error, Transaction};
use tokio_postgres::types::{ToSql, Type};

use crate::{Postgres, append::Arguments, errors::from_tokio_postgres};

/// For code that shares its transaction by reference: pass `&mut &tx`.
impl Transaction<Postgres> for &tokio_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        let (sql, arguments) = store.0.statements.bind(entries)?;
        let mut params: Vec<(&(dyn ToSql + Sync), Type)> = Vec::with_capacity(12);
        match &arguments {
            Arguments::One { texts, version, payload } => {
                params.extend(texts.iter().map(|text| (text as _, Type::TEXT)));
                params.extend([(version as _, Type::INT4), (payload as _, Type::BYTEA)]);
            }
            Arguments::Many { texts, versions, payloads } => {
                params.extend(texts.iter().map(|texts| (texts as _, Type::TEXT_ARRAY)));
                params.extend([
                    (versions as _, Type::INT4_ARRAY),
                    (payloads as _, Type::BYTEA_ARRAY),
                ]);
            }
        }
        // Unnamed, so it is one round trip and works behind a pooler.
        let written = self.execute_typed(sql, &params).await;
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
        (**self).append(store, entries).await
    }
}

impl Commit<Postgres> for deadpool_postgres::Transaction<'_> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}
