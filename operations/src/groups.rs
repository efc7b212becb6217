//! Finds a consumer group, wherever it gets its messages.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use sendoff_consumer::{GroupAdmin, GroupState};
use sendoff_outbox::{Error, internal::within};
use serde::Serialize;

use crate::{Finding, Follower, Kind, Operator, overview::unknown};

pub(crate) const POSTGRES: &str = "postgres";
/// A silent broker must not keep the rest of an overview from its reader.
const GLANCE: Duration = Duration::from_secs(3);

/// Names a consumer group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Its name.
    pub name: String,
    /// `postgres`, `rabbitmq` or `nats`, for a name that is in use on several.
    pub transport: Option<String>,
}

impl From<&str> for Group {
    fn from(name: &str) -> Self {
        Self { name: name.to_owned(), transport: None }
    }
}

/// Where a group stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupView {
    /// Its name.
    pub name: String,
    /// Its kind of broker, or `postgres`.
    pub transport: &'static str,
    /// Its topics.
    pub topics: Vec<String>,
    /// Whether a replica is taking its messages.
    pub running: bool,
    /// The messages that await it, or `None` if its queue has been deleted.
    pub queued: Option<u64>,
    /// Its dead letters.
    pub dead: u64,
}

pub(crate) enum Place {
    Journal(Follower),
    Broker(Arc<dyn GroupAdmin>, GroupState),
}

impl Place {
    pub(crate) fn transport(&self) -> &'static str {
        match self {
            Self::Journal(_) => POSTGRES,
            Self::Broker(broker, _) => broker.kind(),
        }
    }
}

impl Operator {
    /// The groups of each broker that answers, and a finding for each that does not.
    pub async fn broker_groups(&self) -> (Vec<GroupView>, Vec<Finding>) {
        let (mut groups, mut outages) = (Vec::new(), Vec::new());
        let answers =
            join_all(self.brokers.iter().map(|it| within(GLANCE, it.kind(), it.groups(None))));
        for (answer, broker) in answers.await.into_iter().zip(&self.brokers) {
            let transport = broker.kind();
            let view = |GroupState { name, topics, queued, dead, is_running }| GroupView {
                name,
                transport,
                topics,
                running: is_running,
                queued,
                dead,
            };
            match answer {
                Ok(states) => groups.extend(states.into_iter().map(view)),
                Err(error) => outages.push(Finding::failed(transport, &error)),
            }
        }
        (groups, outages)
    }

    /// The same, with the groups that follow the journal.
    pub async fn groups(&self) -> Result<(Vec<GroupView>, Vec<Finding>), Error> {
        let (followers, (mut groups, outages)) =
            tokio::join!(self.followers(), self.broker_groups());
        groups.extend(followers?.into_iter().filter(|it| it.kind == Kind::Group).map(|it| {
            GroupView {
                name: it.name,
                transport: POSTGRES,
                topics: it.topics.unwrap_or_default(),
                running: it.running,
                queued: Some(it.behind + it.held),
                dead: it.dead,
            }
        }));
        Ok((groups, outages))
    }

    /// Each place where there is such a group; at least one.
    pub(crate) async fn places(&self, group: &Group) -> Result<Vec<Place>, Error> {
        let is_wanted = |kind: &str| group.transport.as_deref().is_none_or(|it| it == kind);
        let mut followers = self.followers().await?;
        followers.retain(|it| it.kind == Kind::Group && is_wanted(POSTGRES));
        let named = followers.iter().filter(|it| it.name == group.name);
        let mut places = Vec::from_iter(named.cloned().map(Place::Journal));
        for broker in self.brokers.iter().filter(|broker| is_wanted(broker.kind())) {
            let states = broker.groups(Some(&group.name)).await?;
            places.extend(states.into_iter().map(|state| Place::Broker(broker.clone(), state)));
        }
        if !places.is_empty() {
            return Ok(places);
        }
        let (others, _) = self.broker_groups().await;
        let others = others.iter().filter(|it| is_wanted(it.transport)).map(|it| &*it.name);
        let error =
            unknown("group", &group.name, followers.iter().map(|it| &*it.name).chain(others));
        let hint = if self.brokers.is_empty() { ". A broker's groups need its URL" } else { "" };
        Err(Error::NotFound(format!("{error}{hint}")))
    }

    pub(crate) async fn place(&self, group: &Group) -> Result<Place, Error> {
        let mut places = self.places(group).await?;
        if places.len() > 1 {
            let all = Vec::from_iter(places.iter().map(Place::transport)).join(" and ");
            let name = &group.name;
            return Err(Error::Config(format!(
                "there is a group `{name}` on {all}; choose one, with `--broker`"
            )));
        }
        Ok(places.swap_remove(0))
    }
}
