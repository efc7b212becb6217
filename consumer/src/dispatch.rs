//! Takes deliveries from the broker and gives each a task, one at a time for each key.

use std::{
    collections::{HashMap, VecDeque, hash_map},
    convert::Infallible,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use sendoff_outbox::{Backoff, Entry, EntryError, Error, internal::printable};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::{
    Cause, Deliveries, Delivery, DeliveryOutcome, Disposition, Reason,
    consumer::Shared,
    outcome::Subject,
    turn::{Places, step_aside},
};

const RESUBSCRIBE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// With the default backoff, this gives a rolling deploy about ten minutes to bring a handler.
const UNHANDLED_REDELIVERIES: u32 = 30;
/// For telling the broker that we stop, on top of the shutdown timeout.
const FAREWELL: Duration = Duration::from_secs(2);

struct Job {
    delivery: Delivery,
    entry: Result<Entry, EntryError>,
}

pub(crate) struct Dispatcher {
    consumer: Arc<Shared>,
    places: Arc<Places>,
    deliveries: Option<Box<dyn Deliveries>>,
    /// Each task returns its entry, whose key it has finished with.
    tasks: JoinSet<Option<Entry>>,
    /// The keys that have a task, each with the deliveries that wait behind it.
    busy_keys: HashMap<String, VecDeque<Job>>,
}

impl Dispatcher {
    pub(crate) fn new(consumer: Arc<Shared>) -> Self {
        let places = Places::new(consumer.concurrency);
        Self {
            consumer,
            places,
            deliveries: None,
            tasks: JoinSet::new(),
            busy_keys: HashMap::new(),
        }
    }

    pub(crate) async fn run_until(mut self, stop: CancellationToken) {
        stop.run_until_cancelled(self.keep_consuming()).await;
        self.shut_down().await;
    }

    async fn keep_consuming(&mut self) -> Infallible {
        loop {
            let Err(error) = self.consume().await;
            let Shared { intake, subscription, .. } = &*self.consumer;
            tracing::warn!(group = subscription.group, %error, "subscribing again");
            intake.fail(error);
            // The broker delivers these again. Running handlers go on, and their claims hold.
            self.deliveries = None;
            self.busy_keys.values_mut().for_each(VecDeque::clear);
            sleep(RESUBSCRIBE.delay(intake.failures())).await;
        }
    }

    async fn consume(&mut self) -> Result<Infallible, Error> {
        let Shared { subscriber, subscription, intake, .. } = &*self.consumer.clone();
        self.deliveries = Some(subscriber.subscribe(subscription).await?);
        intake.pass();
        // Tasks of earlier subscriptions count too, so that reconnecting cannot pile them up.
        let most_tasks = 2 * usize::from(subscription.prefetch);
        loop {
            let deliveries = self.deliveries.as_mut().expect("it was set above");
            tokio::select! {
                biased;
                Some(finished) = self.tasks.join_next() => self.start_next_of(finished.ok().flatten()),
                delivery = deliveries.next(), if self.tasks.len() < most_tasks => self.accept(delivery?),
            }
        }
    }

    fn accept(&mut self, delivery: Delivery) {
        let job = Job { entry: Entry::from_envelope(&delivery.topic, &delivery.body), delivery };
        if let Some(key) = job.entry.as_ref().ok().and_then(Entry::key) {
            match self.busy_keys.entry(key.to_owned()) {
                hash_map::Entry::Occupied(waiting) => return waiting.into_mut().push_back(job),
                hash_map::Entry::Vacant(free) => drop(free.insert(VecDeque::new())),
            }
        }
        self.spawn(job);
    }

    fn start_next_of(&mut self, finished: Option<Entry>) {
        let Some(key) = finished.as_ref().and_then(Entry::key) else { return };
        match self.busy_keys.get_mut(key).and_then(VecDeque::pop_front) {
            Some(job) => self.spawn(job),
            None => drop(self.busy_keys.remove(key)),
        }
    }

    fn spawn(&mut self, job: Job) {
        let (consumer, places) = (self.consumer.clone(), self.places.clone());
        self.tasks.spawn(async move {
            let entry = job.entry.clone().ok();
            // An observer's panic must not leave the key busy. The panic hook has reported it.
            let _ = AssertUnwindSafe(handle(&consumer, &places, job)).catch_unwind().await;
            entry
        });
    }

    async fn shut_down(mut self) {
        self.places.close();
        let group = &self.consumer.subscription.group;
        let deadline = Instant::now() + self.consumer.shutdown_timeout;
        if let Some(deliveries) = &mut self.deliveries {
            let _ =
                timeout_at(deadline.min(Instant::now() + FAREWELL), deliveries.stop_intake()).await;
        }
        let finished = async { while self.tasks.join_next().await.is_some() {} };
        if timeout_at(deadline, finished).await.is_err() {
            tracing::warn!(
                group,
                handlers = self.tasks.len(),
                "cancelling handlers that did not finish"
            );
            self.tasks.abort_all();
        }
        if let Some(deliveries) = self.deliveries
            && !matches!(timeout(FAREWELL, deliveries.close()).await, Ok(Ok(())))
        {
            tracing::warn!(group, "the broker may deliver the last messages again");
        }
    }
}

async fn handle(consumer: &Shared, places: &Arc<Places>, Job { delivery, entry }: Job) {
    let verdict = verdict(consumer, entry, delivery.topic, delivery.redeliveries);
    let Some(mut outcome) = places.take_turn(verdict).await else { return };
    outcome.observers.get_or_insert_with(|| consumer.base.observers.clone());

    let (acker, cause) = (delivery.acker, outcome.cause.clone());
    let answer = |disposition| async move {
        match (disposition, cause) {
            (Disposition::Ack, _) => acker.ack().await,
            (Disposition::Reject, Some(cause)) => acker.reject(&cause).await,
            _ => acker.requeue().await,
        }
    };
    if let Err(error) = outcome.settle(answer).await {
        let group = &consumer.subscription.group;
        tracing::warn!(group, %error, "a message was not settled, and will be delivered again");
    }
}

async fn verdict(
    consumer: &Shared,
    entry: Result<Entry, EntryError>,
    topic: String,
    redeliveries: u32,
) -> DeliveryOutcome {
    let entry = match entry {
        Ok(entry) => entry,
        Err(error) => {
            let cause = Cause::new(Reason::Undecodable, &error.to_string(), 0);
            let subject = Subject::Undecodable { topic: printable(&topic) };
            return DeliveryOutcome::new(Disposition::Reject, Some(cause), subject);
        }
    };
    let Err(problem) = consumer.router.find(&entry).map(drop) else {
        let Ok(outcome) = consumer.service.clone().oneshot(entry).await;
        return outcome;
    };
    // No retry here can help, but a newer replica may know the type.
    let cause = Cause::new(Reason::Unhandled, &problem, 0);
    if redeliveries >= UNHANDLED_REDELIVERIES {
        return DeliveryOutcome::reject(entry, cause);
    }
    step_aside(sleep(consumer.base.backoff.delay(redeliveries + 1))).await;
    DeliveryOutcome::requeue(entry, cause)
}
