//! The one statement that writes entries, in a form that any driver can bind.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use sendoff_outbox::{BoxError, Entry, Error};
use serde::Serialize;
use tokio_postgres::types::{IsNull, ToSql, Type};

use crate::schema::Schema;

const PLACEHOLDERS: &str = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12";

pub(crate) struct Statements {
    one: Arc<str>,
    one_named: Arc<str>,
    many: Arc<str>,
}

/// A parameter in PostgreSQL's binary format, so that the server casts nothing and no driver needs
/// a feature for times or JSON.
#[derive(Debug)]
pub(crate) struct Argument {
    pub(crate) kind: Type,
    pub(crate) bytes: Option<Bytes>,
}

impl Statements {
    pub(crate) fn new(schema: &Schema) -> Self {
        let sql = |start: &str| schema.sql(&format!("{start}{PLACEHOLDERS})")).into();
        Self {
            one: sql("SELECT @schema@.append("),
            // Planning this costs more than calling `append`, and running it less.
            one_named: sql("INSERT INTO @schema@.entries (seq, id, event_type, topic, key, \
                 aggregate_type, metadata, principal, observability, occurred_at, created_at, \
                 version, payload) VALUES ((TABLE @schema@.draw), "),
            many: sql("SELECT @schema@.append_all("),
        }
    }

    pub(crate) fn bind(
        &self,
        entries: &[Entry],
        is_named: bool,
    ) -> Result<(&Arc<str>, [Argument; 12]), Error> {
        let sql = match entries {
            [_] if is_named => &self.one_named,
            [_] => &self.one,
            _ => &self.many,
        };
        Ok((sql, arguments(entries).map_err(|error| Error::backend("encoding an entry", error))?))
    }
}

fn arguments(entries: &[Entry]) -> Result<[Argument; 12], BoxError> {
    const TEXT: [Type; 2] = [Type::TEXT, Type::TEXT_ARRAY];
    const JSON: [Type; 2] = [Type::JSON, Type::JSON_ARRAY];
    const TIME: [Type; 2] = [Type::TIMESTAMPTZ, Type::TIMESTAMPTZ_ARRAY];

    let bytes = entries.iter().map(|entry| entry.size() + 256).sum();
    let mut columns = Columns { entries, buffer: BytesMut::with_capacity(bytes) };
    Ok([
        columns.of(TEXT, Entry::id)?,
        columns.of(TEXT, Entry::event_type)?,
        columns.of(TEXT, Entry::topic)?,
        columns.of(TEXT, Entry::key)?,
        columns.of(TEXT, Entry::aggregate_type)?,
        columns.of(JSON, |entry| json(entry.metadata(), entry.metadata().is_empty()))?,
        columns.of(JSON, |entry| json(entry.principal(), entry.principal().is_anonymous()))?,
        columns.of(JSON, |entry| json(entry.observability(), entry.observability().is_empty()))?,
        columns.of(TIME, Entry::occurred_at)?,
        columns.of(TIME, Entry::created_at)?,
        // It fits, or the entry would not have been built.
        columns.of([Type::INT4, Type::INT4_ARRAY], |entry| entry.version().cast_signed())?,
        columns.of([Type::BYTEA, Type::BYTEA_ARRAY], Entry::payload)?,
    ])
}

struct Columns<'a> {
    entries: &'a [Entry],
    buffer: BytesMut,
}

impl<'a> Columns<'a> {
    /// One entry's value, or an array of all entries' values.
    fn of<T: ToSql>(
        &mut self,
        [one, many]: [Type; 2],
        value: impl Fn(&'a Entry) -> T,
    ) -> Result<Argument, BoxError> {
        let (is_null, kind) = match self.entries {
            [entry] => (value(entry).to_sql(&one, &mut self.buffer)?, one),
            entries => {
                (Vec::from_iter(entries.iter().map(value)).to_sql(&many, &mut self.buffer)?, many)
            }
        };
        Ok(Argument {
            kind,
            bytes: matches!(is_null, IsNull::No).then(|| self.buffer.split().freeze()),
        })
    }
}

fn json(value: &impl Serialize, is_empty: bool) -> Option<String> {
    (!is_empty).then(|| serde_json::to_string(value).expect("a map of strings always serialises"))
}
