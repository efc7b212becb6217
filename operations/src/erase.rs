use std::collections::BTreeMap;

use sendoff_consumer::Decision;
use sendoff_outbox::{Error, internal::ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{DeadFilter, Filter, Operator, Run, dead::Seen, groups::Place};

/// Whose data to erase.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Erasure {
    /// The entries with this subject. From those that it only acted in, its id and session go.
    Subject(String),
    /// The entries of this tenant.
    Tenant(String),
    /// The entries with this key.
    Key(String),
}

/// What an erasure removes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Erased {
    /// How many entries.
    pub entries: u64,
    /// The same, by type.
    pub event_types: BTreeMap<String, u64>,
    /// How many of them some relay or group has not delivered, and now never will.
    pub undelivered: u64,
    /// How many other entries lose their actor.
    pub anonymised: u64,
    /// How many dead letters on brokers.
    pub dead_letters: u64,
    /// The same, by topic and group. Another service on the same broker may use the same keys.
    pub dead_letters_of: BTreeMap<String, u64>,
    /// Where copies may remain.
    pub out_of_reach: Vec<String>,
}

#[derive(Deserialize)]
struct Step {
    #[serde(flatten)]
    erased: Erased,
    next: Option<i64>,
}

impl Operator {
    /// Deletes entries, with their errors and dead letters, optionally of one topic or pattern only.
    /// Followers and rebuilds pass over the gaps. If it is interrupted, run it again.
    pub async fn erase(
        &self,
        erasure: &Erasure,
        topic: Option<&str>,
        run: Run,
    ) -> Result<Erased, Error> {
        let mut filter = Filter { topic: topic.map(Into::into), ..Filter::default() };
        let (by, field, value) = match erasure {
            Erasure::Subject(value) => ("subject", &mut filter.subject, value),
            Erasure::Tenant(value) => ("tenant", &mut filter.tenant, value),
            Erasure::Key(value) => ("key", &mut filter.key, value),
        };
        ensure(!value.is_empty(), "say whose data to erase")?;
        *field = Some(value.clone());

        // In this order, a broker that is down or a right that is missing stops it before any change.
        let (mut total, mut groups) = (Erased::default(), Vec::new());
        for broker in &self.brokers {
            let all = broker.groups(None).await?;
            groups.extend(all.into_iter().map(|it| Place::Broker(broker.clone(), it)));
        }
        let mut arguments =
            json!({ "filter": filter.checked()?, "by": by, "dry_run": run == Run::Dry });
        total.add(self.store.operate("erase_scheduled", arguments.clone()).await?);
        loop {
            let Step { erased, next } = self.store.operate("erase", arguments.clone()).await?;
            total.add(erased);
            let Some(next) = next else { break };
            arguments["cursor"] = next.into();
        }
        self.erase_dead_letters(&groups, &filter, run, &mut total).await?;
        self.name_what_remains(&mut total).await?;
        Ok(total)
    }

    async fn erase_dead_letters(
        &self,
        groups: &[Place],
        filter: &Filter,
        run: Run,
        total: &mut Erased,
    ) -> Result<(), Error> {
        let (wanted, mut acted_in, mut unreadable) = (DeadFilter::default(), 0, 0);
        let own = DeadFilter { entry: filter.clone(), ..DeadFilter::default() };
        let decide = |seen: Seen<'_>| {
            let subject = seen.entry.as_ref().map(|entry| entry.principal().subject_id());
            match (subject, &filter.subject) {
                (None, _) => unreadable += 1,
                _ if !seen.fits(&own) => {}
                (Some(theirs), Some(subject)) if theirs != Some(subject) => acted_in += 1,
                _ => {
                    total.dead_letters += 1;
                    let place = format!("{} in the group {}", seen.dead.topic, seen.dead.holder);
                    *total.dead_letters_of.entry(place).or_default() += 1;
                    return if run == Run::Real { Decision::Discard } else { Decision::Keep };
                }
            }
            Decision::Keep
        };
        self.sift(groups, &wanted, None, decide).await?;
        let kept = [
            (acted_in, "are someone else's, and name the subject as their actor"),
            (unreadable, "are in no format of sendoff's"),
        ];
        let kept = kept.into_iter().filter(|(count, _)| *count > 0);
        total
            .out_of_reach
            .extend(kept.map(|(count, why)| format!("{count} dead letters that {why}")));
        Ok(())
    }

    async fn name_what_remains(&self, total: &mut Erased) -> Result<(), Error> {
        let mut projections = self.projections().await?;
        projections.retain(|it| {
            it.mode != "side_effects"
                && total.event_types.keys().any(|name| it.event_types.contains(name))
        });
        let model =
            |name| format!("the read model `{name}`, until `sendoff projection rebuild {name}`");
        total.out_of_reach.extend(projections.iter().map(|it| model(&it.name)));
        let always = [
            self.brokers.is_empty().then_some("dead letters on a broker, since none was given"),
            Some("messages in broker queues, and those that a running process has already read"),
            Some(
                "whatever handlers have stored, and other entries' payloads that mention the same person",
            ),
            Some(
                "logs, traces, backups, and PostgreSQL's own files until it has vacuumed and reused them",
            ),
        ];
        total.out_of_reach.extend(always.into_iter().flatten().map(String::from));
        Ok(())
    }
}

impl Erased {
    fn add(&mut self, step: Self) {
        for (event_type, entries) in step.event_types {
            *self.event_types.entry(event_type).or_default() += entries;
            self.entries += entries;
        }
        self.undelivered += step.undelivered;
        self.anonymised += step.anonymised;
    }
}
