use opentelemetry::{
    KeyValue,
    metrics::{Counter, Gauge, Histogram, Meter},
};

use super::{Measurement, PollPhase, RelayOutcome};

const SECONDS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
const MINUTES: [f64; 7] = [30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0];

pub(super) struct Instruments {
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
    pub(super) fn new(meter: &Meter) -> Self {
        let counter =
            |name, description| meter.u64_counter(name).with_description(description).build();
        Self {
            relayed: counter("outbox_relayed_total", "Entries that the relay dealt with"),
            poll_duration: meter
                .f64_histogram("outbox_poll_duration_seconds")
                .with_description("Time spent in each phase of relaying a batch")
                .with_unit("s")
                .with_boundaries(SECONDS.to_vec())
                .build(),
            batch_size: meter
                .u64_histogram("outbox_batch_size")
                .with_description("Entries found by each poll")
                .with_boundaries(vec![1.0, 5.0, 10.0, 25.0, 50.0, 100.0, 200.0, 500.0])
                .build(),
            reclaimed: counter("outbox_reclaimed_total", "Entries taken over from a lapsed lease"),
            cleaned: counter("outbox_cleaned_total", "Entries removed by retention"),
            pending_depth: meter
                .u64_gauge("outbox_pending_depth")
                .with_description("Entries waiting to be published")
                .build(),
            emit_dropped: counter(
                "outbox_emit_failopen_dropped_total",
                "Entries dropped by a direct emitter that fails open",
            ),
            consumer_rejected: counter("outbox_consumer_rejected_total", "Messages dead-lettered"),
            projection_pending: meter
                .u64_gauge("projection_pending_events")
                .with_description("Positions between a projection's checkpoint and the head")
                .build(),
            projection_lag: meter
                .f64_gauge("projection_event_replay_lag_seconds")
                .with_description("Age of the oldest event that a projection has not applied")
                .with_unit("s")
                .build(),
            rebuild_events: counter(
                "projection_rebuild_events_total",
                "Events applied by rebuilds",
            ),
            rebuild_duration: meter
                .f64_histogram("projection_rebuild_duration_seconds")
                .with_description("Time from the start of a rebuild to its end")
                .with_unit("s")
                .with_boundaries([&SECONDS[..], &MINUTES].concat())
                .build(),
            rabbitmq_publish_failed: counter(
                "rabbitmq_publish_failed_total",
                "Messages that RabbitMQ did not confirm",
            ),
        }
    }

    pub(super) fn record(&self, owner: &str, measurement: Measurement<'_>) {
        let owner = KeyValue::new("owner", owner.to_owned());
        let topic = |topic: &str| KeyValue::new("topic", topic.to_owned());
        let projection = |name: &str| KeyValue::new("projection", name.to_owned());
        match measurement {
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
