use std::{fmt, str::FromStr};

use sendoff_outbox::{
    Error, Journal,
    internal::{check_pattern, ensure},
};
use serde::{Deserialize, Serialize, de::IntoDeserializer};
use serde_json::json;

use crate::{Operator, Time};

/// Chooses entries. Each field that is set narrows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Filter {
    /// The topic, which may have wildcards.
    pub topic: Option<String>,
    /// The key.
    pub key: Option<String>,
    /// The principal's tenant.
    pub tenant: Option<String>,
    /// The principal's subject or actor.
    pub subject: Option<String>,
    /// Written at this time or later.
    pub since: Option<Time>,
    /// Written before this time.
    pub until: Option<Time>,
}

impl Filter {
    pub(crate) fn checked(&self) -> Result<&Self, Error> {
        self.topic.as_deref().map(check_pattern).transpose()?;
        Ok(self)
    }
}

/// An entry's state, or that it is not due yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "see `State`")]
pub enum Stage {
    Scheduled,
    Pending,
    Claiming,
    Published,
    Dead,
}

impl Stage {
    /// All of them, in the order of an entry's life.
    pub const ALL: [Self; 5] =
        [Self::Scheduled, Self::Pending, Self::Claiming, Self::Published, Self::Dead];
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Stage {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

/// Asks for a page of entries.
#[derive(Clone, Debug)]
pub struct Query {
    /// Which entries.
    pub filter: Filter,
    /// Only those in this state. Scheduled ones are listed only when this asks for them.
    pub state: Option<Stage>,
    /// The relay, or group that follows the journal, whose states these are. Default: the slowest relay's.
    pub follower: Option<String>,
    /// The last page's `next`.
    pub cursor: Option<u64>,
    /// The most entries, from 1 to 1,000. Default: 50.
    pub limit: usize,
}

impl Default for Query {
    fn default() -> Self {
        Self { filter: Filter::default(), state: None, follower: None, cursor: None, limit: 50 }
    }
}

/// Some entries.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Page {
    /// The entries.
    pub entries: Vec<Listed>,
    /// Where to go on, unless there are no more.
    pub next: Option<u64>,
}

/// An entry, without its payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "these are the `outbox` view's columns")]
pub struct Listed {
    pub id: String,
    pub position: Option<u64>,
    pub state: Stage,
    pub topic: String,
    pub event_type: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub created_at: Time,
    pub deliver_at: Option<Time>,
    pub attempts: u32,
    pub last_error: Option<String>,
}

impl Operator {
    /// The newest entries that fit. It searches for about 100 ms, so where followers have not indexed
    /// the journal yet, a page may be short or empty and still have a `next`.
    pub async fn list(&self, query: &Query) -> Result<Page, Error> {
        let Query { filter, state, follower, cursor, limit } = query;
        ensure((1..=1000).contains(limit), "a page holds 1 to 1,000 entries")?;
        ensure(*cursor < Some(1 << 62), "the cursor must be a page's `next`")?;
        let list = if *state == Some(Stage::Scheduled) { "list_scheduled" } else { "list" };
        let arguments = json!({
            "filter": filter.checked()?, "state": state, "follower": follower, "cursor": cursor, "limit": limit,
        });
        self.store.operate(list, arguments).await
    }

    /// What has joined the journal since the last call's `next`, in order. The first call, with `None`,
    /// only finds the end.
    pub async fn tail(&self, filter: &Filter, cursor: Option<u64>) -> Result<Page, Error> {
        // A role that may not cut sees entries once a follower has.
        let _ = self.store.cut_all().await;
        self.store.operate("tail", json!({ "filter": filter.checked()?, "cursor": cursor })).await
    }
}
