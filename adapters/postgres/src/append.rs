//! The one statement that writes entries, in a form that any driver can bind.

use std::{borrow::Cow, sync::Arc, time::SystemTime};

use sendoff_outbox::{Entry, Error};
use serde::Serialize;

use crate::schema::Schema;

const TEXT_COLUMNS: usize = 10;

pub(crate) type Text<'a> = Option<Cow<'a, str>>;

pub(crate) struct Statements {
    one: Arc<str>,
    one_named: Arc<str>,
    many: Arc<str>,
}

/// The statement's parameters, in order. Only text, integers and bytes, so that no driver needs a
/// feature for times or JSON.
pub(crate) enum Arguments<'a> {
    One { texts: [Text<'a>; TEXT_COLUMNS], version: i32, payload: &'a [u8] },
    Many { texts: [Vec<Text<'a>>; TEXT_COLUMNS], versions: Vec<i32>, payloads: Vec<&'a [u8]> },
}

impl Statements {
    pub(crate) fn new(schema: &Schema) -> Self {
        let call = |function: &str| {
            let template = format!(
                "SELECT @schema@.{function}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
            );
            schema.sql(&template).into()
        };
        // Planning it costs more than calling `append`, and running it less.
        let one_named = schema.sql(
            "INSERT INTO @schema@.entries (seq, id, event_type, topic, key, aggregate_type, metadata, \
             principal, observability, occurred_at, created_at, version, payload) \
             VALUES ((TABLE @schema@.draw), $1, $2, $3, $4, $5, $6::json, $7::json, $8::json, \
             $9::timestamptz, $10::timestamptz, $11, $12)",
        );
        Self { one: call("append"), one_named: one_named.into(), many: call("append_all") }
    }

    pub(crate) fn bind<'a>(
        &self,
        entries: &'a [Entry],
        is_named: bool,
    ) -> Result<(&Arc<str>, Arguments<'a>), Error> {
        // An entry's version fits, or it would not have been built.
        let version = |entry: &Entry| entry.version().cast_signed();
        if let [entry] = entries {
            let (texts, version, payload) = (texts(entry)?, version(entry), entry.payload());
            let sql = if is_named { &self.one_named } else { &self.one };
            return Ok((sql, Arguments::One { texts, version, payload }));
        }
        let mut columns = std::array::from_fn(|_| Vec::with_capacity(entries.len()));
        for entry in entries {
            columns.iter_mut().zip(texts(entry)?).for_each(|(column, text)| column.push(text));
        }
        let versions = entries.iter().map(version).collect();
        let payloads = entries.iter().map(Entry::payload).collect();
        Ok((&self.many, Arguments::Many { texts: columns, versions, payloads }))
    }
}

fn texts(entry: &Entry) -> Result<[Text<'_>; TEXT_COLUMNS], Error> {
    Ok([
        Some(entry.id().into()),
        Some(entry.event_type().into()),
        Some(entry.topic().into()),
        entry.key().map(Cow::from),
        entry.aggregate_type().map(Cow::from),
        json(entry.metadata(), entry.metadata().is_empty())?,
        json(entry.principal(), entry.principal().is_anonymous())?,
        json(entry.observability(), entry.observability().is_empty())?,
        time(entry.occurred_at())?,
        time(entry.created_at())?,
    ])
}

fn json(value: &impl Serialize, is_empty: bool) -> Result<Text<'static>, Error> {
    let json = (!is_empty).then(|| serde_json::to_string(value).map(Cow::from));
    json.transpose().map_err(|error| Error::backend("encoding an entry", error))
}

fn time(time: SystemTime) -> Result<Text<'static>, Error> {
    let time = jiff::Timestamp::try_from(time)
        .map_err(|error| Error::backend("encoding an entry", error))?;
    Ok(Some(format!("{time:.6}").into()))
}
