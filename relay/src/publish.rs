use sendoff_outbox::{
    Entry, Measurement, Metrics, PollPhase, PublishError, Publisher,
    internal::{Operation, messaging_span},
};
use tokio::time::Instant;

/// One call of the publisher, timed, with a span for each entry that belongs to a trace.
pub(crate) async fn publish(
    publisher: &dyn Publisher,
    entries: &[Entry],
    metrics: &Metrics,
) -> Vec<Result<(), PublishError>> {
    let began = Instant::now();
    let spans: Vec<_> = (entries.iter().enumerate())
        .filter(|(_, entry)| entry.observability().traceparent().is_some())
        .map(|(index, entry)| (index, messaging_span(Operation::Send(entry))))
        .collect();

    let mut results = publisher.publish(entries).await;
    results.resize_with(entries.len(), || {
        Err(PublishError::Unavailable("the publisher gave no result".into()))
    });

    for (index, span) in spans {
        // An exporter ends a span at its last exit.
        span.in_scope(|| {
            span.record("otel.status_code", results[index].is_err().then_some("error"))
        });
    }
    metrics
        .record(Measurement::PollDuration { phase: PollPhase::Publish, duration: began.elapsed() });
    results
}
