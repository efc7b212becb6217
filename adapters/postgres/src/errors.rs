use sendoff_outbox::{BoxError, Error, internal::printable};
use tokio_postgres::error::SqlState;

use crate::schema::Schema;

const LEASE_LOST: &str = "SO001";
const PROJECTION_REFUSED: &str = "SO003";
const NOT_FOUND: &str = "SO004";
const SEQUENCE_WENT_BACK: &str = "SO002";

/// What every driver can tell of a server's error. Its detail is left out: that may quote a row.
pub(crate) struct ServerError {
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) hint: Option<String>,
    pub(crate) constraint: Option<String>,
}

impl ServerError {
    fn text(&self) -> String {
        printable(
            &self.hint.iter().fold(self.message.clone(), |text, hint| format!("{text}. {hint}")),
        )
    }

    pub(crate) fn of(error: &tokio_postgres::Error) -> Option<Self> {
        error.as_db_error().map(|error| Self {
            code: error.code().code().to_owned(),
            message: error.message().to_owned(),
            hint: error.hint().map(str::to_owned),
            constraint: error.constraint().map(str::to_owned),
        })
    }
}

/// For a statement of ours.
pub(crate) fn classify(schema: &Schema, server: Option<ServerError>, source: BoxError) -> Error {
    let Some(error) = &server else { return classify_any(server, source) };
    let is = |state: SqlState| error.code == state.code();
    match (error.code.as_str(), error.constraint.as_deref()) {
        (SEQUENCE_WENT_BACK, _) => Error::SequenceWentBack(error.text()),
        (NOT_FOUND, _) => Error::NotFound(error.text()),
        (PROJECTION_REFUSED, Some(name)) => {
            Error::Projection { name: name.to_owned(), problem: error.text() }
        }
        (_, Some("entries_id" | "scheduled_id")) => Error::DuplicateId,
        (_, Some("entries_pkey")) => Error::SequenceWentBack(schema.sql(
            "the journal's sequence has gone back; run: \
             SELECT setval('@schema@.entries_seq', max(seq)) FROM @schema@.entries",
        )),
        _ if is(SqlState::INVALID_SCHEMA_NAME) => schema.needs_migration("missing"),
        _ if is(SqlState::UNDEFINED_FUNCTION) || is(SqlState::UNDEFINED_TABLE) => {
            schema.needs_migration("missing or outdated")
        }
        _ if is(SqlState::INSUFFICIENT_PRIVILEGE) => {
            let remedy = "the manual's PostgreSQL page lists the grants that each role needs";
            let message =
                format!("PostgreSQL: {} (SQLSTATE {}); {remedy}", error.text(), error.code);
            Error::Backend { message, source }
        }
        _ => classify_any(server, source),
    }
}

/// For a commit, which may fail over the application's own statements.
pub(crate) fn classify_any(server: Option<ServerError>, source: BoxError) -> Error {
    match server {
        None => Error::backend("PostgreSQL", source),
        Some(error) if error.code == LEASE_LOST => Error::LeaseLost,
        Some(error) => {
            let message = format!("PostgreSQL: {} (SQLSTATE {})", error.text(), error.code);
            Error::Backend { message, source }
        }
    }
}

pub(crate) fn from_tokio_postgres(schema: &Schema, error: tokio_postgres::Error) -> Error {
    classify(schema, ServerError::of(&error), error.into())
}

pub(crate) fn unexpected_answer() -> Error {
    Error::backend("PostgreSQL", "an unexpected answer; has the schema been changed by hand?")
}
