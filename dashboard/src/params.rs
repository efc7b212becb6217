//! The fields of a query string and of a form, which pages and the API read alike.

use std::{collections::HashMap, fmt::Display, str::FromStr};

use axum::{
    body::to_bytes,
    extract::{FromRequest, Request},
    http::StatusCode,
};
use sendoff_consumer::projection::Command;
use sendoff_operations::{DeadFilter, Filter, Group, Holder, Query};
use sendoff_outbox::internal::printable;

use crate::failure::Failure;

const MOST_BYTES: usize = 256 << 10;
/// A misspelt filter must not widen an action.
const KNOWN: [&str; 23] = [
    "all",
    "cause",
    "count",
    "cursor",
    "done",
    "dry_run",
    "error",
    "group",
    "id",
    "in_place",
    "key",
    "limit",
    "next",
    "position",
    "relay",
    "since",
    "state",
    "subject",
    "tenant",
    "token",
    "topic",
    "transport",
    "until",
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Params(Vec<(String, String)>);

impl<S: Sync> FromRequest<S> for Params {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let (parts, body) = request.into_parts();
        let too_large = |_| Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "the form is over 256 KiB");
        let body = to_bytes(body, MOST_BYTES).await.map_err(too_large)?;
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let pairs = Vec::from_iter(
            pairs
                .chain(form_urlencoded::parse(&body))
                .map(|(name, it)| (name.into_owned(), it.into_owned())),
        );
        let mut values = HashMap::new();
        for (name, value) in pairs.iter().filter(|(name, _)| name != "id") {
            if values.insert(name, value).is_some_and(|earlier| earlier != value) {
                return Err(Failure::invalid(format!("`{}` is given twice", printable(name))));
            }
        }
        if pairs.iter().any(|(_, value)| value.contains('\0')) {
            return Err(Failure::invalid("no field can hold a NUL"));
        }
        match pairs.iter().find(|(name, _)| !KNOWN.contains(&name.as_str())) {
            Some((name, _)) => Err(Failure::invalid(format!(
                "there is no field `{}`; send fields in the query string, or as a form",
                printable(name)
            ))),
            None => Ok(Self(pairs)),
        }
    }
}

impl Params {
    pub(crate) fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect())
    }

    /// An empty field is one that a form's user has left alone.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub(crate) fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// Refuses an empty field, which in an action would mean "all".
    pub(crate) fn without_blanks(&self) -> Result<&Self, Failure> {
        let blank = self.0.iter().find(|(_, value)| value.is_empty());
        blank.map_or(Ok(self), |(name, _)| Err(Failure::invalid(format!("`{name}` is empty"))))
    }

    pub(crate) fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Failure> {
        let invalid = |error| Failure::invalid(printable(&format!("`{name}` is invalid: {error}")));
        self.get(name).map(str::parse).transpose().map_err(invalid)
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool, Failure> {
        Ok(self.parse(name)?.unwrap_or(false))
    }

    /// Only these fields, and those that are not empty.
    pub(crate) fn only(&self, names: &[&str]) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(name, it)| names.contains(&name.as_str()) && !it.is_empty())
                .cloned()
                .collect(),
        )
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        Self(self.0.iter().filter(|(other, it)| other != name && !it.is_empty()).cloned().collect())
    }

    pub(crate) fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut all = self.without(name);
        all.0.push((name.to_owned(), value.to_string()));
        all
    }

    pub(crate) fn pairs(&self) -> &[(String, String)] {
        &self.0
    }

    pub(crate) fn encoded(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish()
    }

    pub(crate) fn query(&self) -> Result<Query, Failure> {
        Ok(Query {
            filter: self.filter()?,
            state: self.parse("state")?,
            follower: self.owned("relay"),
            cursor: self.parse("cursor")?,
            limit: self.parse("limit")?.unwrap_or(Query::default().limit),
        })
    }

    pub(crate) fn holder(&self) -> Result<Holder, Failure> {
        match (self.owned("relay"), self.owned("group")) {
            (Some(name), None) => Ok(Holder::Relay(name)),
            (None, Some(name)) => {
                Ok(Holder::Group(Group { name, transport: self.owned("transport") }))
            }
            _ => Err(Failure::invalid("name either a `relay` or a `group`")),
        }
    }

    pub(crate) fn dead_filter(&self) -> Result<DeadFilter, Failure> {
        Ok(DeadFilter {
            ids: self.all("id").map(String::from).collect(),
            entry: self.filter()?,
            cause: self.owned("cause"),
            error: self.owned("error"),
            limit: self.parse("limit")?,
        })
    }

    pub(crate) fn command(&self, name: &str) -> Result<Command, Failure> {
        Ok(match name {
            "rebuild" => {
                Command::Rebuild { in_place: self.flag("in_place")?, tenant: self.owned("tenant") }
            }
            "cancel" => Command::CancelRebuild,
            "restart" => Command::Restart,
            "skip" => Command::Skip(
                self.parse("position")?
                    .ok_or_else(|| Failure::invalid("give the `position` to skip"))?,
            ),
            "pause" => Command::Pause,
            "resume" => Command::Resume,
            _ => {
                return Err(Failure::new(
                    StatusCode::NOT_FOUND,
                    "a projection has no such command",
                ));
            }
        })
    }

    fn filter(&self) -> Result<Filter, Failure> {
        Ok(Filter {
            topic: self.owned("topic"),
            key: self.owned("key"),
            tenant: self.owned("tenant"),
            subject: self.owned("subject"),
            since: self.parse("since")?,
            until: self.parse("until")?,
        })
    }

    fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(it, value)| it == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    fn owned(&self, name: &str) -> Option<String> {
        self.get(name).map(String::from)
    }
}
