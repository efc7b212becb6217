use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use opentelemetry::{
    KeyValue,
    metrics::{Counter, Gauge, Histogram, Meter},
};

use super::{Measurement, PollPhase, RelayOutcome};
use crate::sync::lock;

const SECONDS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
/// The conventions' own.
const MESSAGING_SECONDS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];
/// Topics come from outside, so any past this many share the label `other`.
const MOST_TOPICS: usize = 100;
const MINUTES: [f64; 7] = [30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0];

pub(super) struct Instruments {
    topics: Mutex<HashSet<Arc<str>>>,
    sent: Counter<u64>,
    send_duration: Histogram<f64>,
    consumed: Counter<u64>,
    process_duration: Histogram<f64>,
    leading: Gauge<u64>,
    dead: Gauge<u64>,
    waiting_topics: Gauge<u64>,
    oldest_pending: Gauge<f64>,
    relayed: Counter<u64>,
    poll_duration: Histogram<f64>,
    batch_size: Histogram<u64>,
    reclaimed: Counter<u64>,
    cleaned: Counter<u64>,
    pending_depth: Gauge<u64>,
    emit_dropped: Counter<u64>,
    consumer_rejected: Counter<u64>,
    rabbitmq_publish_failed: Counter<u64>,
    projection_pending: Gauge<u64>,
    projection_lag: Gauge<f64>,
    rebuild_events: Counter<u64>,
    rebuild_duration: Histogram<f64>,
}

impl Instruments {
    /// A name that ends in its unit is given none, which an exporter might append again.
    pub(super) fn new(meter: &Meter) -> Self {
        let counter =
            |name, description| meter.u64_counter(name).with_description(description).build();
        let gauge = |name, description| meter.u64_gauge(name).with_description(description).build();
        let messages = |name, description| {
            meter.u64_counter(name).with_description(description).with_unit("{message}").build()
        };
        let duration = |name, description| {
            let histogram = meter.f64_histogram(name).with_description(description).with_unit("s");
            histogram.with_boundaries(MESSAGING_SECONDS.to_vec()).build()
        };
        Self {
            topics: Mutex::default(),
            sent: messages("messaging.client.sent.messages", "Entries sent to the broker"),
            send_duration: duration(
                "messaging.client.operation.duration",
                "Time from sending a batch to its confirms",
            ),
            consumed: messages(
                "messaging.client.consumed.messages",
                "Messages delivered to a group",
            ),
            process_duration: duration(
                "messaging.process.duration",
                "Time of one call of a handler",
            ),
            leading: gauge("outbox_relay_leading", "Whether this replica holds the lease"),
            dead: gauge("outbox_dead_entries", "Entries that the relay has given up on"),
            waiting_topics: gauge("outbox_waiting_topics", "Topics that the broker does not take"),
            oldest_pending: meter
                .f64_gauge("outbox_oldest_pending_seconds")
                .with_description("Age of the oldest entry that waits to be published")
                .build(),
            relayed: counter("outbox_relayed_total", "Entries that the relay dealt with"),
            poll_duration: meter
                .f64_histogram("outbox_poll_duration_seconds")
                .with_description("Time spent in each phase of relaying a batch")
                .with_boundaries(SECONDS.to_vec())
                .build(),
            batch_size: meter
                .u64_histogram("outbox_batch_size")
                .with_description("Entries found by each poll")
                .with_boundaries(vec![1.0, 5.0, 10.0, 25.0, 50.0, 100.0, 200.0, 500.0])
                .build(),
            reclaimed: counter("outbox_reclaimed_total", "Entries taken over from a lapsed lease"),
            cleaned: counter("outbox_cleaned_total", "Entries removed by retention"),
            pending_depth: gauge("outbox_pending_depth", "Entries waiting to be published"),
            emit_dropped: counter(
                "outbox_emit_failopen_dropped_total",
                "Entries dropped by a direct emitter that fails open",
            ),
            consumer_rejected: counter("outbox_consumer_rejected_total", "Messages dead-lettered"),
            projection_pending: gauge(
                "projection_pending_events",
                "Positions between a projection's checkpoint and the head",
            ),
            projection_lag: meter
                .f64_gauge("projection_event_replay_lag_seconds")
                .with_description("Age of the oldest event that a projection has not applied")
                .build(),
            rebuild_events: counter(
                "projection_rebuild_events_total",
                "Events applied by rebuilds",
            ),
            rebuild_duration: meter
                .f64_histogram("projection_rebuild_duration_seconds")
                .with_description("Time from the start of a rebuild to its end")
                .with_boundaries([&SECONDS[..], &MINUTES].concat())
                .build(),
            rabbitmq_publish_failed: counter(
                "rabbitmq_publish_failed_total",
                "Messages that RabbitMQ did not confirm",
            ),
        }
    }

    fn bounded(&self, topic: &str) -> Arc<str> {
        let mut topics = lock(&self.topics);
        if topics.len() < MOST_TOPICS && !topics.contains(topic) {
            topics.insert(topic.into());
        }
        topics.get(topic).cloned().unwrap_or_else(|| "other".into())
    }

    fn messaging(
        &self,
        operation: &'static str,
        topic: &str,
        own: KeyValue,
        error: Option<&'static str>,
    ) -> Vec<KeyValue> {
        let always = [
            KeyValue::new("messaging.system", "sendoff"),
            KeyValue::new("messaging.operation.name", operation),
            KeyValue::new("messaging.operation.type", operation),
            KeyValue::new("messaging.destination.name", self.bounded(topic)),
            own,
        ];
        always.into_iter().chain(error.map(|kind| KeyValue::new("error.type", kind))).collect()
    }

    pub(super) fn record(&self, owner: &str, measurement: Measurement<'_>) {
        let owner = KeyValue::new("owner", owner.to_owned());
        let group = |owner: KeyValue| KeyValue::new("messaging.consumer.group.name", owner.value);
        let topic = |topic: &str| KeyValue::new("topic", self.bounded(topic));
        let projection = |name: &str| KeyValue::new("projection", name.to_owned());
        match measurement {
            Measurement::Sent { topic, count, duration, error } => {
                let labels = self.messaging("send", topic, owner, error);
                self.sent.add(count, &labels);
                self.send_duration.record(duration.as_secs_f64(), &labels);
            }
            Measurement::Consumed { topic } => {
                self.consumed.add(1, &self.messaging("process", topic, group(owner), None));
            }
            Measurement::Processed { topic, duration, failed } => {
                let labels =
                    self.messaging("process", topic, group(owner), failed.then_some("_OTHER"));
                self.process_duration.record(duration.as_secs_f64(), &labels);
            }
            Measurement::Leading { is_leading } => self.leading.record(is_leading.into(), &[owner]),
            Measurement::Obstacles { dead, waiting_topics, oldest_pending } => {
                let labels = [owner];
                self.dead.record(dead, &labels);
                self.waiting_topics.record(waiting_topics, &labels);
                self.oldest_pending.record(oldest_pending.as_secs_f64(), &labels);
            }
            Measurement::ProjectionBehind { projection: name, pending, lag } => {
                let labels = [owner, projection(name)];
                self.projection_pending.record(pending, &labels);
                self.projection_lag.record(lag.as_secs_f64(), &labels);
            }
            Measurement::ProjectionReplayed { projection: name, events } => {
                self.rebuild_events.add(events, &[owner, projection(name)]);
            }
            Measurement::ProjectionRebuilt { projection: name, success, duration } => {
                let labels = [owner, projection(name), KeyValue::new("success", success)];
                self.rebuild_duration.record(duration.as_secs_f64(), &labels);
            }
            Measurement::Relayed { outcome, count } => {
                self.relayed.add(count, &[owner, KeyValue::new("outcome", outcome_label(outcome))]);
            }
            Measurement::PollDuration { phase, duration } => {
                let phase = KeyValue::new("phase", phase_label(phase));
                self.poll_duration.record(duration.as_secs_f64(), &[owner, phase]);
            }
            Measurement::BatchSize { entries } => self.batch_size.record(entries, &[owner]),
            Measurement::Reclaimed { count } => self.reclaimed.add(count, &[owner]),
            Measurement::Cleaned { count } => {
                self.cleaned.add(count, &[owner, KeyValue::new("status", "published")]);
            }
            Measurement::PendingDepth { count } => self.pending_depth.record(count, &[owner]),
            Measurement::EmitDropped { topic: name } => {
                self.emit_dropped.add(1, &[owner, topic(name)])
            }
            Measurement::ConsumerRejected { topic: name, reason } => {
                self.consumer_rejected
                    .add(1, &[owner, topic(name), KeyValue::new("reason", reason)]);
            }
            Measurement::RabbitMqPublishFailed { reason } => {
                self.rabbitmq_publish_failed.add(1, &[owner, KeyValue::new("reason", reason)]);
            }
        }
    }
}

fn outcome_label(outcome: RelayOutcome) -> &'static str {
    match outcome {
        RelayOutcome::Published => "published",
        RelayOutcome::Retried => "retried",
        RelayOutcome::Dead => "dead",
        RelayOutcome::Dropped => "dropped",
        RelayOutcome::Skipped => "skipped",
        RelayOutcome::Lost => "lost",
    }
}

fn phase_label(phase: PollPhase) -> &'static str {
    match phase {
        PollPhase::Claim => "claim",
        PollPhase::Publish => "publish",
        PollPhase::WriteBack => "write_back",
        PollPhase::Total => "total",
    }
}
