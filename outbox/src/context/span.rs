//! Spans after OpenTelemetry's messaging conventions, and the trace context that links them.

use std::fmt;

use tracing::Span;

use crate::Entry;

/// A step in an entry's life that has a span.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// Emitting to a topic.
    Create(&'a str),
    /// Publishing to the broker.
    Send(&'a Entry),
    /// Handling, in the named group.
    Process(&'a Entry, &'a str),
}

/// The span for an operation. Those of an existing entry continue the entry's trace.
pub fn messaging_span(operation: Operation<'_>) -> Span {
    let (name, kind, topic, entry, group) = match operation {
        Operation::Create(topic) => ("create", "producer", topic, None, None),
        Operation::Send(entry) => ("send", "client", entry.topic(), Some(entry), None),
        Operation::Process(entry, group) => {
            ("process", "consumer", entry.topic(), Some(entry), Some(group))
        }
    };
    let span = tracing::info_span!(
        target: "sendoff",
        // An entry's span must not join the trace of whatever task happens to carry it.
        parent: if entry.is_some() { None } else { Span::current().id() },
        "sendoff",
        otel.name = format_args!("{name} {topic}"),
        otel.kind = kind,
        otel.status_code = tracing::field::Empty,
        "error.type" = tracing::field::Empty,
        messaging.system = "sendoff",
        messaging.operation.name = name,
        "messaging.operation.type" = name,
        messaging.destination.name = topic,
        messaging.consumer.group.name = group,
        messaging.message.id = entry.map(Entry::id),
    );
    #[cfg(feature = "opentelemetry")]
    if !span.is_disabled()
        && let Some(parent) = entry.and_then(|entry| entry.observability().traceparent())
        && let Some(parent) = TraceParent::parse(parent)
    {
        otel::continue_trace(&span, parent);
    }
    span
}

/// Marks a [`messaging_span`] as failed. `kind` is one of a few names.
pub fn fail_span(span: &Span, kind: &'static str) {
    span.record("otel.status_code", "error").record("error.type", kind);
}

/// A W3C `traceparent`.
#[derive(Clone, Copy)]
pub(super) struct TraceParent {
    pub(super) trace_id: u128,
    span_id: u64,
    flags: u8,
}

impl TraceParent {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut hex = |digits: usize| {
            let lower_case =
                |part: &&str| part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
            let part = parts.next().filter(|part| part.len() == digits).filter(lower_case)?;
            u128::from_str_radix(part, 16).ok()
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let valid = parts.next().is_none() && version != 0xff && trace_id != 0 && span_id != 0;
        valid.then_some(Self { trace_id, span_id: span_id as u64, flags: flags as u8 })
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

#[cfg(feature = "opentelemetry")]
pub(super) use otel::current_traceparent;

#[cfg(not(feature = "opentelemetry"))]
pub(super) fn current_traceparent() -> Option<TraceParent> {
    None
}

#[cfg(feature = "opentelemetry")]
mod otel {
    use opentelemetry::{
        Context,
        trace::{SpanContext, TraceContextExt, TraceFlags, TraceState},
    };
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::TraceParent;

    pub(in crate::context) fn current_traceparent() -> Option<TraceParent> {
        let context = Span::current().context();
        let span = context.span();
        let span = span.span_context();
        span.is_valid().then(|| TraceParent {
            trace_id: u128::from_be_bytes(span.trace_id().to_bytes()),
            span_id: u64::from_be_bytes(span.span_id().to_bytes()),
            flags: span.trace_flags().to_u8(),
        })
    }

    pub(super) fn continue_trace(span: &Span, parent: TraceParent) {
        let parent = SpanContext::new(
            parent.trace_id.into(),
            parent.span_id.into(),
            TraceFlags::new(parent.flags),
            true,
            TraceState::NONE,
        );
        // It fails only when the application exports no traces.
        let _ = span.set_parent(Context::new().with_remote_span_context(parent));
    }
}
