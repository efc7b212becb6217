use bytes::BytesMut;
use sendoff_outbox::{BoxError, Commit, Entry, Error, Transaction};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::{Postgres, append::Argument, errors::from_tokio_postgres};

impl ToSql for Argument {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        self.bytes.as_deref().to_sql(kind, out)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// For code that shares its transaction by reference: pass `&mut &tx`.
impl Transaction<Postgres> for &tokio_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        let (sql, arguments) = store.0.statements.bind(entries, false)?;
        let params = arguments.each_ref().map(|argument| (argument as _, argument.kind.clone()));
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
        if self.statement_cache.size() == 0 {
            return (**self).append(store, entries).await;
        }
        let (sql, arguments) = store.0.statements.bind(entries, true)?;
        let types = arguments.each_ref().map(|argument| argument.kind.clone());
        let write = async {
            self.execute_raw(&self.prepare_typed_cached(sql, &types).await?, &arguments).await
        };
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
