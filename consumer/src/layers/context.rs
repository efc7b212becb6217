use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use sendoff_outbox::{
    Entry,
    internal::{Operation, messaging_span, take_ready},
};
use tower::{Layer, Service};
use tracing::Instrument;

/// Restores an entry's principal and request ids around the service, in a span of its trace.
#[derive(Clone, Debug)]
pub struct ContextLayer {
    group: Arc<str>,
}

impl ContextLayer {
    /// `group` labels the spans.
    pub fn new(group: &str) -> Self {
        Self { group: group.into() }
    }
}

impl<S> Layer<S> for ContextLayer {
    type Service = InContext<S>;

    fn layer(&self, inner: S) -> InContext<S> {
        InContext { inner, group: self.group.clone() }
    }
}

/// The service of [`ContextLayer`].
#[derive(Clone, Debug)]
pub struct InContext<S> {
    inner: S,
    group: Arc<str>,
}

impl<S> Service<Entry> for InContext<S>
where
    S: Service<Entry, Future: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, entry: Entry) -> Self::Future {
        let mut inner = take_ready(&mut self.inner);
        let span = messaging_span(Operation::Process(&entry, &self.group));
        // `call` runs inside too, because a service may read the context before it returns a future.
        Box::pin(entry.clone().scope(async move { inner.call(entry).await }).instrument(span))
    }
}
