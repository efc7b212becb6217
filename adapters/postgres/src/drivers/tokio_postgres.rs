use async_trait::async_trait;
use bytes::BytesMut;
use deadpool_postgres::{Object, Pool};
use sendoff_consumer::projection::{Database, Driver, Session, Tx};
use sendoff_outbox::{
    AnyConnection, BoxError, Commit, Entry, Error, Transaction, internal::within,
};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::{BEGIN, POOL_DEADLINE, PgDriver};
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

    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        Some(AnyConnection::Shared(self.client()))
    }
}

impl Transaction<Postgres> for tokio_postgres::Transaction<'_> {
    async fn append(&mut self, store: &Postgres, entries: &[Entry]) -> Result<(), Error> {
        (&*self).append(store, entries).await
    }

    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        Some(AnyConnection::Shared(self.client()))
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

    fn connection(&mut self) -> Option<AnyConnection<'_>> {
        Some(AnyConnection::Shared(self.client()))
    }
}

impl Commit<Postgres> for deadpool_postgres::Transaction<'_> {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}

/// The driver of projections whose `Tx` is a `tokio_postgres::Client`. Their pool is deadpool's.
#[derive(Debug)]
pub struct TokioPostgres;

impl Driver for TokioPostgres {
    type Connection = tokio_postgres::Client;
}

impl PgDriver for TokioPostgres {
    async fn query(
        store: &Postgres,
        tx: Tx<'_, Self>,
        sql: &str,
        params: &[Option<&str>],
    ) -> Result<Option<String>, Error> {
        let params: Vec<_> = params.iter().map(|param| (param as _, Type::TEXT)).collect();
        let value = tx
            .query_typed(sql, &params)
            .await
            .and_then(|rows| rows.first().map_or(Ok(None), |row| row.try_get(0)));
        value.map_err(|error| from_tokio_postgres(&store.0.connections.schema, error))
    }
}

/// Closes its connection unless it commits, so none returns to the pool inside a transaction.
struct OwnedTransaction(Option<Object>);

impl OwnedTransaction {
    fn client(&self) -> &tokio_postgres::Client {
        self.0.as_ref().expect("it is taken only at the end")
    }

    async fn send(&self, command: &str) -> Result<(), Error> {
        let send = async {
            self.client()
                .batch_execute(command)
                .await
                .map_err(|error| Error::backend("PostgreSQL", error))
        };
        within(POOL_DEADLINE, "PostgreSQL", send).await
    }
}

#[async_trait]
impl Database<TokioPostgres> for Pool {
    async fn begin(&self) -> Result<Box<dyn Session<TokioPostgres>>, Error> {
        let get =
            async { self.get().await.map_err(|error| Error::unreachable("PostgreSQL", error)) };
        let tx = OwnedTransaction(Some(within(POOL_DEADLINE, "PostgreSQL", get).await?));
        tx.send(BEGIN).await?;
        Ok(Box::new(tx))
    }
}

#[async_trait]
impl Session<TokioPostgres> for OwnedTransaction {
    fn tx(&mut self) -> Tx<'_, TokioPostgres> {
        Tx::shared(self.client())
    }

    async fn commit(mut self: Box<Self>) -> Result<(), Error> {
        self.send("COMMIT").await.map(|()| self.0 = None)
    }
}

impl Drop for OwnedTransaction {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
