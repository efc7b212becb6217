use std::{collections::BTreeMap, fmt};

use futures_util::future::join_all;
use sendoff_outbox::{Error, internal::printable};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Dead, DeadFilter, Group, Holder, Kind, Operator, Payload, Stage, Time};

/// All that is known of one entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Story {
    /// The entry.
    pub entry: EntryView,
    /// Where it stands with each relay, and each group that takes it from the journal.
    pub deliveries: Vec<Delivery>,
    /// The groups whose inbox, in this schema, records it as handled.
    pub handled_by: Vec<String>,
    /// Its dead letters on brokers.
    #[serde(skip_deserializing)]
    pub dead_letters: Vec<Dead>,
    /// The brokers that did not answer, and the groups with too many dead letters to search here.
    #[serde(skip_deserializing)]
    pub not_searched: Vec<String>,
    /// The projections that take its type.
    pub projections: Vec<Applied>,
}

/// An entry as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "these are the `outbox` view's columns")]
pub struct EntryView {
    pub id: String,
    pub position: Option<u64>,
    pub event_type: String,
    pub version: i64,
    pub topic: String,
    pub key: Option<String>,
    pub aggregate_type: Option<String>,
    pub occurred_at: Time,
    pub created_at: Time,
    pub deliver_at: Option<Time>,
    pub ingested: bool,
    pub principal: BTreeMap<String, String>,
    pub observability: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub content_type: Option<String>,
    #[serde(deserialize_with = "Payload::from_base64")]
    pub payload: Option<Payload>,
}

/// Where an entry stands with a relay or a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Delivery {
    /// The follower.
    pub name: String,
    /// Its kind.
    pub kind: Kind,
    /// The entry's state.
    pub state: Stage,
    /// How a published one ended: `confirmed`, `discarded`, `dropped`, `journal_only` or `skipped`.
    pub outcome: Option<String>,
    /// How often it has failed, while it is held.
    pub attempts: u32,
    /// The last of those failures.
    pub last_error: Option<String>,
    /// What a pending one waits for.
    pub waits_for: Option<Obstacle>,
}

/// What a pending entry waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "what", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Obstacle {
    /// It is scheduled.
    ItsTime { at: Time },
    /// The first held entry of its key.
    EarlierEntry { id: String, is_dead: bool, error: Option<String> },
    /// No replica holds the follower's lease.
    RunningReplica,
    /// The broker does not take its topic.
    ItsTopic { reason: String },
    /// It has failed.
    NextAttempt { at: Time },
    /// The follower has this many to deal with first.
    Backlog { entries: u64 },
}

/// Where an entry stands with a projection.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// The projection.
    pub name: String,
    /// How far it has got with the entry.
    pub progress: Progress,
    /// Why it is stuck on it, or has skipped it.
    pub error: Option<String>,
}

/// See [`Applied`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is its name")]
pub enum Progress {
    Applied,
    Pending,
    Stuck,
    Skipped,
    BeforeItsStart,
    NeedsRebuild,
}

impl Story {
    /// Takes out the payload and the metadata.
    pub fn hide_payload(&mut self) {
        (self.entry.payload, self.entry.metadata) = (None, BTreeMap::new());
    }
}

impl Delivery {
    /// What has happened, in a sentence without the error.
    pub fn summary(&self) -> String {
        let done = if self.kind == Kind::Relay { "confirmed by the broker" } else { "handled" };
        match (&self.waits_for, self.state, self.outcome.as_deref()) {
            (Some(obstacle), ..) => obstacle.to_string(),
            (_, Stage::Dead, _) => format!("given up after {} attempts", self.attempts),
            (_, Stage::Claiming, _) => {
                "on its way; if this lasts, check the broker or handler".into()
            }
            (.., Some("discarded")) => "discarded by a person".into(),
            (.., Some("dropped")) => "dropped, since no group wanted its topic".into(),
            (.., Some("journal_only")) => "kept in the journal only".into(),
            (.., Some("skipped")) => format!("written before this {} began", self.kind),
            _ => done.into(),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ItsTime { at } => write!(f, "scheduled, and due {}", at.relative()),
            Self::EarlierEntry { id, is_dead, .. } => {
                let state = if *is_dead { "dead" } else { "held" };
                write!(f, "waits behind {id}, which has the same key and is {state}")
            }
            Self::RunningReplica => f.write_str("waits, because no replica is running"),
            Self::ItsTopic { reason } => write!(f, "waits with its topic: {reason}"),
            Self::NextAttempt { at } => write!(f, "its next attempt is due {}", at.relative()),
            Self::Backlog { entries } => write!(f, "waits behind a backlog of {entries}"),
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Operator {
    /// One entry's story, or [`Error::NotFound`].
    pub async fn story(&self, id: &str) -> Result<Story, Error> {
        let stored = self.store.operate::<Option<Story>>("story", json!({ "id": id }));
        let (story, (groups, outages)) = tokio::join!(stored, self.broker_groups());
        let (story, mut dead_letters) = (story?, Vec::new());
        let mut not_searched = Vec::from_iter(outages.into_iter().map(|it| it.check.to_owned()));

        let filter = &DeadFilter { ids: vec![id.to_owned()], ..DeadFilter::default() };
        let groups = groups.into_iter().filter(|group| group.dead > 0);
        let searches = groups.map(|group| async move {
            let transport = Some(group.transport.to_owned());
            let (holder, mut found) =
                (Holder::Group(Group { name: group.name, transport }), Vec::new());
            let is_whole = self.glance(&holder, filter, |dead| found.push(dead)).await;
            (holder, found, is_whole.unwrap_or(false))
        });
        for (holder, found, is_whole) in join_all(searches).await {
            not_searched.extend((!is_whole && found.is_empty()).then(|| holder.to_string()));
            dead_letters.extend(found);
        }
        let id = printable(id);
        match (story, dead_letters.first()) {
            (Some(story), _) => Ok(Story { dead_letters, not_searched, ..story }),
            (None, Some(Dead { holder, .. })) => Err(Error::NotFound(format!(
                "the journal no longer has `{id}`, but it is a dead letter: see `sendoff dlq show {holder} {id}`"
            ))),
            (None, None) => Err(Error::NotFound(format!(
                "no entry has the id `{id}`: it was never committed, or has been pruned or erased"
            ))),
        }
    }
}
