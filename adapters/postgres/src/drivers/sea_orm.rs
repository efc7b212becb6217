use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend, DbErr, Statement, Value};
use sendoff_outbox::{Commit, Error};

use super::{Execute, transactions};
use crate::{
    Postgres,
    append::{Binding, Call},
    errors::{ServerError, classify},
};

transactions!(
    DatabaseTransaction,
    /// For SeaORM's `transaction` closure, which lends the transaction: pass `&mut tx`.
    &DatabaseTransaction,
);

impl Execute for &DatabaseTransaction {
    fn binding(&self) -> Binding {
        Binding::TextAndBytes
    }

    async fn execute_call(&mut self, store: &Postgres, call: Call<'_>) -> Result<u64, Error> {
        let values = (call.arguments.into_iter())
            .map(|argument| argument.into_text_or_bytes().map_or_else(Value::from, Value::from));
        let statement = Statement::from_sql_and_values(DbBackend::Postgres, &**call.sql, values);
        match self.execute_raw(statement).await {
            Ok(result) => Ok(result.rows_affected()),
            Err(error) => Err(classify(&store.0.connections.schema, server(&error), error.into())),
        }
    }
}

impl Execute for DatabaseTransaction {
    fn binding(&self) -> Binding {
        Binding::TextAndBytes
    }

    async fn execute_call(&mut self, store: &Postgres, call: Call<'_>) -> Result<u64, Error> {
        (&*self).execute_call(store, call).await
    }
}

impl Commit<Postgres> for DatabaseTransaction {
    async fn commit(self) -> Result<(), Error> {
        self.commit().await.map_err(|error| Error::backend("PostgreSQL", error))
    }
}

fn server(error: &DbErr) -> Option<ServerError> {
    match error {
        DbErr::Exec(sea_orm::RuntimeErr::SqlxError(error)) => super::sqlx::server(error),
        _ => None,
    }
}
