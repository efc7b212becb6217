//! A relay's outlet: batches to a broker, with a pause while it is down.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use sendoff_outbox::{
    Backoff, Entry, Error, Measurement, Metrics, PollPhase, PublishError, Publisher,
    internal::{Operation, fail_span, messaging_span, pack},
};
use tokio::{task::JoinSet, time::Instant};

use crate::{
    relay::Shared,
    session::Outlet,
    window::{Parcel, Window},
};

const CONCURRENT_PUBLISHES: usize = 4;
const OUTAGE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

struct Published {
    parcels: Vec<Parcel>,
    results: Vec<Result<(), PublishError>>,
}

pub(crate) struct Publishing<'a> {
    relay: &'a Shared,
    publisher: &'a Arc<dyn Publisher>,
    calls: JoinSet<Published>,
    paused_until: Option<Instant>,
}

impl<'a> Publishing<'a> {
    pub(crate) fn new(relay: &'a Shared, publisher: &'a Arc<dyn Publisher>) -> Self {
        Self { relay, publisher, calls: JoinSet::new(), paused_until: None }
    }
}

impl Outlet for Publishing<'_> {
    fn start(&mut self, window: &mut Window) {
        self.paused_until.take_if(|until| *until <= Instant::now());
        let limit = self.relay.policy.batch_size.div_ceil(CONCURRENT_PUBLISHES);
        // After a timeout, the link may just be too slow for several at once.
        let most = if self.relay.publishes.failures() > 0 { 1 } else { CONCURRENT_PUBLISHES };
        while self.paused_until.is_none() && self.calls.len() < most {
            let parcels = window.start_batch(limit);
            if parcels.is_empty() {
                break;
            }
            let (publisher, metrics) = (self.publisher.clone(), self.relay.metrics.clone());
            self.calls.spawn(async move {
                let results = publish(&*publisher, &parcels, &metrics).await;
                Published { parcels, results }
            });
        }
    }

    async fn finish(&mut self, window: &mut Window) -> Result<bool, Error> {
        let Some(joined) = self.calls.join_next().await else {
            return std::future::pending().await;
        };
        let Published { parcels, results } =
            joined.map_err(|panic| Error::backend("the publisher", panic))?;
        let outage = results.iter().find_map(|result| match result {
            Err(PublishError::Unavailable(cause)) => Some(cause.clone()),
            _ => None,
        });
        window.finish_batch(&parcels, results);
        let publishes = &self.relay.publishes;
        match &outage {
            Some(cause) if self.paused_until.is_none() => {
                tracing::warn!(cause, "the broker is unavailable; entries wait");
                publishes.fail(cause);
                self.paused_until = Some(Instant::now() + OUTAGE.delay(publishes.failures()));
            }
            Some(_) => {}
            None => publishes.pass(),
        }
        Ok(outage.is_none())
    }

    fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }
}

/// One call of the publisher, timed, with a span for each entry that belongs to a trace.
async fn publish(
    publisher: &dyn Publisher,
    parcels: &[Parcel],
    metrics: &Metrics,
) -> Vec<Result<(), PublishError>> {
    let began = Instant::now();
    let spans: Vec<_> = (parcels.iter().enumerate())
        .flat_map(|(index, parcel)| parcel.entries().iter().map(move |entry| (index, entry)))
        .filter(|(_, entry)| entry.observability().traceparent().is_some())
        .map(|(index, entry)| (index, messaging_span(Operation::Send(entry))))
        .collect();

    let results = send(publisher, parcels).await;

    for (index, span) in spans {
        // An exporter ends a span at its last exit.
        span.in_scope(|| {
            failure(&results[index]).into_iter().for_each(|kind| fail_span(&span, kind))
        });
    }
    let (duration, mut counts) = (began.elapsed(), HashMap::<_, u64>::default());
    for (entries, result) in parcels.iter().map(Parcel::entries).zip(&results) {
        *counts.entry((entries[0].topic(), failure(result))).or_default() += entries.len() as u64;
    }
    for ((topic, error), count) in counts {
        metrics.record(Measurement::Sent { topic, count, duration, error });
    }
    metrics.record(Measurement::PollDuration { phase: PollPhase::Publish, duration });
    results
}

async fn send(publisher: &dyn Publisher, parcels: &[Parcel]) -> Vec<Result<(), PublishError>> {
    let mut messages: Vec<Entry> = Vec::with_capacity(parcels.len());
    let close = |parcel: &Parcel| {
        messages.push(match parcel {
            Parcel::One(_, entry) => entry.clone(),
            Parcel::Pack(_, entries) => {
                pack::close(entries).map_err(|error| PublishError::Invalid(error.to_string()))?
            }
        });
        Ok(())
    };
    let mut results = Vec::from_iter(parcels.iter().map(close));
    let mut sent = publisher.publish(&messages).await.into_iter();
    let missing = || Err(PublishError::Unavailable("the publisher gave no result".into()));
    for result in results.iter_mut().filter(|result| result.is_ok()) {
        *result = sent.next().unwrap_or_else(missing);
    }
    results
}

fn failure(result: &Result<(), PublishError>) -> Option<&'static str> {
    result.as_ref().err().map(|error| match error {
        PublishError::Unavailable(_) => "unavailable",
        PublishError::Unroutable => "unroutable",
        PublishError::Refused(_) => "refused",
        _ => "invalid",
    })
}
