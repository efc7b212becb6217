use diesel::{
    pg::Pg,
    result::Error::DatabaseError,
    sql_types::{Binary, Text},
};
use diesel_async::{AnsiTransactionManager, AsyncPgConnection, RunQueryDsl, TransactionManager};
use sendoff_outbox::{Error, internal::ensure};

use super::{Execute, transactions};
use crate::{
    Postgres,
    append::{Binding, Call},
    errors::{ServerError, classify},
};

transactions!(
    /// diesel has no type for a transaction, so emitting outside one is an error at run time.
    AsyncPgConnection
);

impl Execute for AsyncPgConnection {
    fn binding(&self) -> Binding {
        Binding::TextAndBytes
    }

    async fn execute_call(&mut self, store: &Postgres, call: Call<'_>) -> Result<u64, Error> {
        let status = AnsiTransactionManager::transaction_manager_status_mut(self);
        ensure(
            matches!(status.transaction_depth(), Ok(Some(_))),
            "the diesel connection is not in a transaction; emit inside `conn.transaction(..)`",
        )?;
        let query = diesel::sql_query(&**call.sql).into_boxed::<Pg>();
        let query = call.arguments.into_iter().fold(query, |query, argument| {
            match argument.into_text_or_bytes() {
                Ok(text) => query.bind::<Text, _>(text),
                Err(bytes) => query.bind::<Binary, _>(bytes),
            }
        });
        match query.execute(self).await {
            Ok(rows) => Ok(rows as u64),
            Err(error) => Err(classify(&store.0.connections.schema, server(&error), error.into())),
        }
    }
}

fn server(error: &diesel::result::Error) -> Option<ServerError> {
    let DatabaseError(_, info) = error else { return None };
    Some(ServerError {
        code: info.sqlstate()?.to_string(),
        message: info.message().to_owned(),
        hint: info.hint().map(str::to_owned),
        constraint: info.constraint_name().map(str::to_owned),
    })
}
