use sendoff_outbox::{BoxError, Error, internal::printable};
use tokio_postgres::error::SqlState;

use crate::schema::Schema;

const LEASE_LOST: &str = "SO001";
const PROJECTION_REFUSED: &str = "SO003";
const SEQUENCE_WENT_BACK: &str = "SO002";

/// What every driver can tell of a server's error. Its detail is left out: that may quote a row.
pub(crate) struct ServerError {
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) hint: Option<String>,
    pub(crate) constraint: Option<String>,
}

pub(crate) fn classify(schema: &Schema, server: Option<ServerError>, source: BoxError) -> Error {
    let Some(ServerError { code, message, hint, constraint }) = server else {
        return Error::backend("PostgreSQL", source);
    };
    let text = printable(&hint.into_iter().fold(message, |text, hint| format!("{text}. {hint}")));
    let is = |state: SqlState| code == state.code();
    match (code.as_str(), constraint.as_deref()) {
        (LEASE_LOST, _) => Error::LeaseLost,
        (SEQUENCE_WENT_BACK, _) => Error::SequenceWentBack(text),
        (PROJECTION_REFUSED, Some(name)) => {
            Error::Projection { name: name.to_owned(), problem: text }
        }
        (_, Some("entries_id")) => Error::DuplicateId,
        (_, Some("entries_pkey")) => Error::SequenceWentBack(schema.sql(
            "the journal's sequence has gone back; run: \
             SELECT setval('@schema@.entries_seq', max(seq)) FROM @schema@.entries",
        )),
        _ if is(SqlState::INVALID_SCHEMA_NAME) => schema.needs_migration("missing"),
        _ if is(SqlState::UNDEFINED_FUNCTION) || is(SqlState::UNDEFINED_TABLE) => {
            schema.needs_migration("missing or outdated")
        }
        _ => Error::Backend { message: format!("PostgreSQL: {text} (SQLSTATE {code})"), source },
    }
}

pub(crate) fn from_tokio_postgres(schema: &Schema, error: tokio_postgres::Error) -> Error {
    let server = error.as_db_error().map(|error| ServerError {
        code: error.code().code().to_owned(),
        message: error.message().to_owned(),
        hint: error.hint().map(str::to_owned),
        constraint: error.constraint().map(str::to_owned),
    });
    classify(schema, server, error.into())
}

pub(crate) fn unexpected_answer() -> Error {
    Error::backend("PostgreSQL", "an unexpected answer; has the schema been changed by hand?")
}
