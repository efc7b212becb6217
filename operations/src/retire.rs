//! Removing what is no longer needed.

use std::time::Duration;

use sendoff_outbox::{Error, internal::check_duration};
use sendoff_relay::RelayStore;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Follower, Group, Kind, Operator, Run, groups::Place};

/// What pruning removes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pruned {
    /// How many entries. In a dry run that is an upper bound: it includes those that are held, and the
    /// types that projections keep.
    pub entries: u64,
    /// How many are old enough, and stay because a follower or a waiting topic has not passed them.
    pub held_back: u64,
    /// That follower.
    pub held_back_by: Option<String>,
}

/// What goes with a follower or a group.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Removed {
    /// Which it is, such as `group billing on rabbitmq`.
    pub what: String,
    /// The entries or messages that it has not dealt with, and never will.
    pub unfinished: u64,
    /// Its dead entries or letters.
    pub dead: u64,
}

impl Operator {
    /// Removes published entries now, under the rules of a relay's own retention.
    pub async fn prune(&self, older_than: Duration, run: Run) -> Result<Pruned, Error> {
        check_duration("the age", older_than, Duration::ZERO)?;
        let plan: Pruned =
            self.store.operate("prunable", json!({ "seconds": older_than.as_secs_f64() })).await?;
        if run == Run::Dry {
            return Ok(plan);
        }
        let (mut entries, mut after) = (0, Some(0));
        while let Some(position) = after {
            let step = self.store.prune("", older_than, position).await?;
            (entries, after) = (entries + step.entries, step.continue_after);
        }
        Ok(Pruned { entries, ..plan })
    }

    /// Retires a follower that no longer runs, so that retention stops waiting for it. A projection's
    /// table stays.
    pub async fn remove_follower(
        &self,
        kind: Kind,
        name: &str,
        run: Run,
    ) -> Result<Removed, Error> {
        self.forget(&self.follower(kind, name).await?, run).await
    }

    /// Retires a group that no longer runs, with its queues, messages and dead letters.
    pub async fn remove_group(&self, group: &Group, run: Run) -> Result<Removed, Error> {
        let (broker, state) = match self.place(group).await? {
            Place::Journal(follower) => return self.forget(&follower, run).await,
            Place::Broker(broker, state) => (broker, state),
        };
        let what = stopped(format!("group {} on {}", state.name, broker.kind()), state.is_running)?;
        let unfinished = state.queued.unwrap_or(0) + broker.delayed(&state.name).await?;
        if run == Run::Real {
            broker.remove_group(&state.name).await?;
        }
        Ok(Removed { what, unfinished, dead: state.dead })
    }

    async fn forget(&self, follower: &Follower, run: Run) -> Result<Removed, Error> {
        let Follower { kind, name, running, dead, .. } = follower;
        let what = stopped(format!("{kind} {name}"), *running)?;
        let unfinished = if *kind == Kind::Projection {
            self.head().await?.saturating_sub(follower.position)
        } else {
            self.store.status(&kind.stored(name)).await?.pending
        };
        if run == Run::Real {
            self.store.operate::<bool>("forget", json!({ "follower": kind.stored(name) })).await?;
        }
        Ok(Removed { what, unfinished, dead: *dead })
    }
}

fn stopped(what: String, is_running: bool) -> Result<String, Error> {
    if is_running {
        return Err(Error::Config(format!("the {what} is running; stop all its replicas first")));
    }
    Ok(what)
}
