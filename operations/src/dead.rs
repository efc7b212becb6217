//! A relay's dead entries and a group's dead letters, which are looked at and decided on alike.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::Duration,
};

use sendoff_consumer::{DeadLetter, Decision};
use sendoff_outbox::{
    Entry, Error,
    internal::{cause_of, covers, ensure},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;
use uuid::Uuid;

use crate::{Filter, Group, Kind, Operator, Payload, Run, Time, groups::Place};

/// A broker's dead letters can only be read one by one, so a summary reads for this long.
const GLANCE: Duration = Duration::from_millis(80);
const LEAST_IN_A_GLANCE: usize = 100;
const MOST_LISTED: usize = 10_000;
const MOST_CAUSES: usize = 50;

/// Whose dead entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The relay of this name.
    Relay(String),
    /// A consumer group.
    Group(Group),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Relay(name) => write!(f, "relay {name}"),
            Self::Group(group) => write!(f, "group {}", group.name),
        }
    }
}

/// Chooses dead entries. Each field that is set narrows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeadFilter {
    /// One of these ids.
    pub ids: Vec<String>,
    /// The entry's own fields. Its times are those of the failure.
    pub entry: Filter,
    /// This [`Dead::cause`].
    pub cause: Option<String>,
    /// Text that the reason or the error holds, in any letter case.
    pub error: Option<String>,
    /// No more than this many.
    pub limit: Option<u64>,
}

/// An entry or message that was given up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Dead {
    /// The entry's id. A message that has none gets one from its bytes.
    pub id: String,
    /// The relay or group that gave up.
    pub holder: String,
    /// Where it is kept.
    pub transport: &'static str,
    /// Its topic.
    pub topic: String,
    /// Its key.
    pub key: Option<String>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// The kind of failure.
    pub reason: String,
    /// The last error.
    pub error: String,
    /// Both of those, without the ids and numbers that differ between entries.
    pub cause: String,
    /// How often it was tried.
    pub attempts: u32,
    /// When it was given up.
    pub failed_at: Option<Time>,
    /// The message's body and headers, from [`Operator::dead_letter`] only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<Payload>,
    /// See `body`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
}

/// Dead entries by cause.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Causes {
    /// How many are dead.
    pub total: u64,
    /// The 50 commonest causes. On a broker with many, they count only the first few hundred.
    pub causes: Vec<CauseCount>,
}

impl Causes {
    /// How many of the total the causes cover.
    pub fn counted(&self) -> u64 {
        self.causes.iter().map(|it| it.count).sum()
    }
}

/// See [`Causes`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CauseCount {
    /// A [`Dead::cause`].
    pub cause: String,
    /// How many have it.
    pub count: u64,
}

/// What a person decides about dead entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Try them again, with fresh attempts, for their relay or group alone.
    Retry,
    /// Give them up for good.
    Discard,
}

/// A dead letter, read once.
pub(crate) struct Seen<'a> {
    pub(crate) letter: &'a DeadLetter,
    pub(crate) entry: Option<Entry>,
    pub(crate) dead: Dead,
}

impl<'a> Seen<'a> {
    fn new(letter: &'a DeadLetter, transport: &'static str) -> Self {
        let (entry, message) = (letter.entry().ok(), &letter.message);
        let of_bytes =
            || format!("raw-{}", Uuid::new_v5(&Uuid::NAMESPACE_OID, &message.body).simple());
        let id = entry.as_ref().map(|it| it.id().to_owned()).or_else(|| message.id.clone());
        let dead = Dead {
            id: id.unwrap_or_else(of_bytes),
            holder: letter.group.clone(),
            transport,
            topic: message.topic.clone(),
            key: entry.as_ref().and_then(Entry::key).map(Into::into),
            tenant: entry.as_ref().and_then(|it| it.principal().tenant_id()).map(Into::into),
            reason: letter.reason.clone(),
            error: letter.error.clone(),
            cause: cause_of(&letter.reason, &letter.error),
            attempts: letter.attempts,
            failed_at: letter.failed_at.map(Time),
            body: None,
            headers: BTreeMap::new(),
        };
        Self { letter, entry, dead }
    }

    pub(crate) fn fits(&self, DeadFilter { ids, entry, cause, error, .. }: &DeadFilter) -> bool {
        let (dead, principal) = (&self.dead, self.entry.as_ref().map(Entry::principal));
        let is = |wanted: &Option<String>, value: Option<&str>| {
            wanted.is_none() || wanted.as_deref() == value
        };
        let holds = |part: &String| {
            format!("{}: {}", dead.reason, dead.error).to_lowercase().contains(&part.to_lowercase())
        };
        (ids.is_empty() || ids.contains(&dead.id))
            && entry.topic.as_ref().is_none_or(|pattern| covers(pattern, &dead.topic))
            && is(&entry.key, dead.key.as_deref())
            && is(&entry.tenant, dead.tenant.as_deref())
            && (is(&entry.subject, principal.and_then(|it| it.subject_id()))
                || is(&entry.subject, principal.and_then(|it| it.actor_id())))
            && entry.since <= dead.failed_at
            && entry.until.is_none_or(|until| dead.failed_at < Some(until))
            && is(cause, Some(&dead.cause))
            && error.as_ref().is_none_or(holds)
    }
}

impl Operator {
    /// The first dead entries that fit: 50, unless the filter's limit says otherwise. Looking changes nothing.
    pub async fn dead(&self, holder: &Holder, filter: &DeadFilter) -> Result<Vec<Dead>, Error> {
        let (filter, mut all) =
            (DeadFilter { limit: filter.limit.or(Some(50)), ..filter.clone() }, Vec::new());
        ensure(
            filter.limit <= Some(MOST_LISTED as u64),
            "a list holds at most 10,000 dead entries",
        )?;
        let keep = |seen: Seen<'_>| {
            all.push(seen.dead);
            Decision::Keep
        };
        self.sift(&self.holdings(holder).await?, &filter, None, keep).await?;
        // A broker may give them back in another order after each look.
        all.sort_by_key(|dead| dead.failed_at);
        Ok(all)
    }

    /// One of them, with its body and headers, or [`Error::NotFound`].
    pub async fn dead_letter(&self, holder: &Holder, id: &str) -> Result<Dead, Error> {
        let filter =
            DeadFilter { ids: vec![id.to_owned()], limit: Some(1), ..DeadFilter::default() };
        let mut found = None;
        let keep = |Seen { letter, dead, .. }: Seen<'_>| {
            let (body, headers) =
                (Some(Payload::of(&letter.message.body)), letter.message.headers.clone());
            found = Some(Dead { body, headers, ..dead });
            Decision::Keep
        };
        self.sift(&self.holdings(holder).await?, &filter, None, keep).await?;
        let id = sendoff_outbox::internal::printable(id);
        found.ok_or_else(|| {
            Error::NotFound(format!("the {holder} has nothing dead with the id `{id}`"))
        })
    }

    /// Counts them by cause.
    pub async fn causes(&self, holder: &Holder) -> Result<Causes, Error> {
        let (mut total, mut counts) = (0, HashMap::<String, u64>::new());
        for place in self.holdings(holder).await? {
            match &place {
                Place::Journal(follower) => {
                    let arguments = json!({ "follower": follower.kind.stored(&follower.name), "limit": MOST_CAUSES });
                    let stored: Vec<CauseCount> = self.store.operate("causes", arguments).await?;
                    stored
                        .into_iter()
                        .for_each(|it| *counts.entry(it.cause).or_default() += it.count);
                    total += follower.dead;
                }
                Place::Broker(_, state) => {
                    total += state.dead;
                    let count = |seen: Seen<'_>| {
                        *counts.entry(seen.dead.cause).or_default() += 1;
                        Decision::Keep
                    };
                    self.sift(&[place], &DeadFilter::default(), Some(GLANCE), count).await?;
                }
            }
        }
        let mut causes =
            Vec::from_iter(counts.into_iter().map(|(cause, count)| CauseCount { cause, count }));
        causes.sort_by(|a, b| (b.count, &a.cause).cmp(&(a.count, &b.cause)));
        causes.truncate(MOST_CAUSES);
        Ok(Causes { total, causes })
    }

    /// Retries or discards those that fit, and returns how many they were. An interruption loses none,
    /// though one that was being retried may then also be left among the dead.
    pub async fn decide(
        &self,
        holder: &Holder,
        filter: &DeadFilter,
        verdict: Verdict,
        run: Run,
    ) -> Result<u64, Error> {
        let decision = match (run, verdict) {
            (Run::Dry, _) => Decision::Keep,
            (Run::Real, Verdict::Retry) => Decision::Redrive,
            (Run::Real, Verdict::Discard) => Decision::Discard,
        };
        Ok(self.sift(&self.holdings(holder).await?, filter, None, |_| decision).await?.0)
    }

    /// Looks for a short while, and returns whether that was enough to see them all.
    pub(crate) async fn glance(
        &self,
        holder: &Holder,
        filter: &DeadFilter,
        mut see: impl FnMut(Dead) + Send,
    ) -> Result<bool, Error> {
        let keep = |seen: Seen<'_>| {
            see(seen.dead);
            Decision::Keep
        };
        Ok(self.sift(&self.holdings(holder).await?, filter, Some(GLANCE), keep).await?.1)
    }

    async fn holdings(&self, holder: &Holder) -> Result<Vec<Place>, Error> {
        match holder {
            Holder::Relay(name) => {
                Ok(vec![Place::Journal(self.follower(Kind::Relay, name).await?)])
            }
            Holder::Group(group) => self.places(group).await,
        }
    }

    /// Returns how many fitted, and whether `patience` lasted.
    pub(crate) async fn sift(
        &self,
        places: &[Place],
        filter: &DeadFilter,
        patience: Option<Duration>,
        mut decide: impl FnMut(Seen<'_>) -> Decision + Send,
    ) -> Result<(u64, bool), Error> {
        filter.entry.checked()?;
        let (began, mut looks, mut count, mut lasted) = (Instant::now(), 0, 0, true);
        for place in places {
            let mut step = |letter: &DeadLetter| {
                looks += 1;
                lasted &=
                    looks <= LEAST_IN_A_GLANCE || patience.is_none_or(|it| began.elapsed() < it);
                if !lasted || filter.limit.is_some_and(|limit| count >= limit) {
                    return Decision::Stop;
                }
                let seen = Seen::new(letter, place.transport());
                if !seen.fits(filter) {
                    return Decision::Keep;
                }
                count += 1;
                decide(seen)
            };
            match place {
                Place::Journal(it) => {
                    let (follower, cause) = (it.kind.stored(&it.name), filter.cause.as_deref());
                    self.store.sift_dead(&follower, cause, &filter.ids, &mut step).await?;
                }
                Place::Broker(broker, state) => {
                    broker.sift_dead_letters(&state.name, &mut step).await?
                }
            }
        }
        Ok((count, lasted))
    }
}
