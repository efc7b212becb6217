use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    ids::{Ids, Layout},
    span::{TraceParent, current_traceparent},
};
use crate::{EntryError, entry::check_safe_id};

const TRACE_ID: usize = 0;
const TRACEPARENT: usize = 1;
const REQUEST: usize = 2;
const CORRELATION: usize = 3;
const LAYOUT: Layout = [
    ("traceId", check_safe_id),
    ("traceParent", check_traceparent),
    ("requestId", check_safe_id),
    ("correlationId", check_safe_id),
];

tokio::task_local! {
    static CURRENT: Observability;
}

/// The trace and the request that an event belongs to.
///
/// The trace comes from the current `tracing` span. Request and correlation ids come from
/// [`scope`](Self::scope).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observability(Ids);

impl Observability {
    /// One with no ids.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the request's id, which must be a safe id.
    pub fn request(self, id: impl Into<String>) -> Result<Self, EntryError> {
        self.with(REQUEST, id.into())
    }

    /// Sets the id that ties a whole flow together, which must be a safe id.
    pub fn correlation(self, id: impl Into<String>) -> Result<Self, EntryError> {
        self.with(CORRELATION, id.into())
    }

    fn with(mut self, index: usize, id: String) -> Result<Self, EntryError> {
        self.0.set(&LAYOUT, index, id).map(|()| self)
    }

    /// The ids of the enclosing scope, with the trace of the current span if it has one.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default().in_trace(current_traceparent())
    }

    /// Joins the trace of a `traceparent` from outside, unless it is malformed.
    pub(crate) fn continuing(self, traceparent: Option<&str>) -> Self {
        self.in_trace(traceparent.and_then(TraceParent::parse))
    }

    fn in_trace(self, trace: Option<TraceParent>) -> Self {
        let joined = trace.and_then(|trace| {
            let ids = self.clone().with(TRACE_ID, format!("{:032x}", trace.trace_id));
            ids.and_then(|ids| ids.with(TRACEPARENT, trace.to_string())).ok()
        });
        joined.unwrap_or(self)
    }

    /// Runs `future` with these ids. The scope does not cross `tokio::spawn`.
    pub fn scope<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, future)
    }

    /// The trace's id, taken from the `traceparent` if it was not given.
    pub fn trace_id(&self) -> Option<&str> {
        self.0.get(TRACE_ID).or_else(|| self.traceparent()?.split('-').nth(1))
    }

    /// The W3C `traceparent` of the span that emitted the event.
    pub fn traceparent(&self) -> Option<&str> {
        self.0.get(TRACEPARENT)
    }

    /// The request's id.
    pub fn request_id(&self) -> Option<&str> {
        self.0.get(REQUEST)
    }

    /// The id that ties a whole flow together.
    pub fn correlation_id(&self) -> Option<&str> {
        self.0.get(CORRELATION)
    }

    /// Whether no id is set.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn check_traceparent(field: &'static str, text: &str) -> Result<(), EntryError> {
    let rule = "must be a W3C traceparent in lower case";
    TraceParent::parse(text).map(drop).ok_or(EntryError::Invalid { field, rule })
}

impl Serialize for Observability {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(&LAYOUT, serializer)
    }
}

impl<'de> Deserialize<'de> for Observability {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // No message fails over its trace, so a malformed id is left out.
        Ids::deserialize(&LAYOUT, deserializer).map(|(ids, _)| Self(ids))
    }
}
