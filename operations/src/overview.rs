use std::fmt;

use sendoff_outbox::Error;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Finding, GroupView, Operator, ProjectionView, Time};

/// How the outbox is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Overview {
    /// How many entries have ever been written.
    pub written: u64,
    /// The entries by state.
    pub outbox: Counts,
    /// The topics that a broker does not take.
    pub waiting_topics: Vec<WaitingTopic>,
    /// All that follow the journal.
    pub followers: Vec<Follower>,
    /// The groups on the brokers.
    #[serde(skip_deserializing)]
    pub groups: Vec<GroupView>,
    /// The projections.
    #[serde(skip_deserializing)]
    pub projections: Vec<ProjectionView>,
    /// What needs a person, worst first.
    #[serde(skip_deserializing)]
    pub findings: Vec<Finding>,
}

/// The entries by state, as the relays see them, or else the groups that follow the journal. Of several,
/// the slowest counts, and their dead entries add up.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Not reached yet, held for a later try, or of a waiting topic.
    pub pending: u64,
    /// Being published.
    pub claiming: u64,
    /// Done with, and not pruned yet.
    pub published: u64,
    /// Out of attempts.
    pub dead: u64,
    /// Not due yet, counted up to 10,000.
    pub scheduled: u64,
    /// The age of the oldest pending one.
    pub oldest_pending_seconds: Option<f64>,
}

/// A topic that no group wants, or whose queue is full.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingTopic {
    /// The relay that cannot publish it.
    pub relay: String,
    /// Its name.
    pub topic: String,
    /// What the broker answered.
    pub reason: String,
    /// When it began to wait.
    pub since: Time,
}

/// A relay, a projection, or a group without a broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Follower {
    /// Its name.
    pub name: String,
    /// Which of those it is.
    pub kind: Kind,
    /// Whether a replica holds its lease.
    pub running: bool,
    /// That replica's host and process id.
    pub owner: Option<String>,
    /// How far it has got.
    pub position: u64,
    /// How many entries lie beyond that.
    pub behind: u64,
    /// The age of the oldest entry that it has yet to deal with.
    pub lag_seconds: Option<f64>,
    /// The entries that it has set aside, to try again or behind another of their key.
    pub held: u64,
    /// The entries that it has given up on.
    pub dead: u64,
    /// A group's topics.
    pub topics: Option<Vec<String>>,
}

/// What a [`Follower`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is its name")]
pub enum Kind {
    Relay,
    Group,
    Projection,
}

impl Kind {
    /// The name under which the database knows a follower of this kind.
    pub(crate) fn stored(self, name: &str) -> String {
        if self == Self::Relay { name.to_owned() } else { format!("{self}#{name}") }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Operator {
    /// Counts and positions, and what needs a person. `follower` names the one whose view of the entries
    /// is wanted. A broker that does not answer is a finding, not an error.
    pub async fn overview(&self, follower: Option<&str>) -> Result<Overview, Error> {
        let journal = async {
            let mut overview = self.journal_overview(follower).await?;
            overview.projections = self.views(&overview.followers, overview.written).await?;
            Ok::<_, Error>(overview)
        };
        let (overview, (groups, outages)) = tokio::join!(journal, self.broker_groups());
        let mut overview = Overview { groups, findings: outages, ..overview? };
        overview.diagnose();
        Ok(overview)
    }

    /// The part of the [`overview`](Self::overview) that takes one query: no brokers, no projections'
    /// details and no findings.
    pub async fn journal_overview(&self, follower: Option<&str>) -> Result<Overview, Error> {
        self.store.operate("overview", json!({ "follower": follower })).await
    }

    /// The followers, without their owners and lags.
    pub async fn followers(&self) -> Result<Vec<Follower>, Error> {
        self.store.operate("followers", json!({})).await
    }

    pub(crate) async fn follower(&self, kind: Kind, name: &str) -> Result<Follower, Error> {
        let mut all = self.followers().await?;
        all.retain(|it| it.kind == kind);
        match all.iter().position(|it| it.name == name) {
            Some(index) => Ok(all.swap_remove(index)),
            None => Err(unknown(&kind.to_string(), name, all.iter().map(|it| &*it.name))),
        }
    }
}

pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let name = sendoff_outbox::internal::printable(&name[..name.floor_char_boundary(255)]);
    let known = Vec::from_iter(known.take(20)).join(", ");
    let known =
        if known.is_empty() { "there is none".into() } else { format!("there are: {known}") };
    Error::NotFound(format!("no {what} is named `{name}`; {known}"))
}
