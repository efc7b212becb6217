//! What all templates use.

use askama::Template;
use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::params::Params;

const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One request that the guard has seen.
#[derive(Clone, Debug)]
pub(crate) struct Visit {
    /// Where the router is mounted.
    pub(crate) base: String,
    /// The path below that.
    pub(crate) path: String,
    /// The name under which the visitor may act.
    pub(crate) operator: Option<String>,
}

impl Visit {
    pub(crate) fn home(&self) -> String {
        if self.base.is_empty() { "/".to_owned() } else { self.base.clone() }
    }

    pub(crate) fn is_in(&self, section: &str) -> bool {
        self.path.starts_with(section)
    }

    pub(crate) fn may_act(&self) -> bool {
        self.operator.is_some()
    }

    /// The link to one of a page's things, such as an entry.
    pub(crate) fn item(&self, page: &str, name: &str) -> String {
        format!("{}/{page}/{}", self.base, utf8_percent_encode(name, IN_PATH))
    }

    pub(crate) fn link(&self, page: &str, params: &Params) -> String {
        format!("{}/{page}?{}", self.base, params.encoded())
    }

    pub(crate) fn entries_with(&self, name: &str, value: &str) -> String {
        self.link("entries", &Params::of(&[(name, value)]))
    }
}

pub(crate) fn render(page: impl Template) -> Response {
    page.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
}

/// With commas between thousands.
pub(crate) fn number(value: &u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", number(&thousands), value % 1000),
    }
}

/// A state's name, as people write it.
pub(crate) fn words(state: impl ToString) -> String {
    state.to_string().replace('_', " ")
}

pub(crate) fn lag(seconds: &Option<f64>) -> String {
    seconds.map_or_else(|| "–".to_owned(), sendoff_operations::span)
}
