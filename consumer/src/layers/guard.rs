use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_outbox::{BoxError, Entry};
use tower::{Layer, Service};

/// Turns a panic, and a call that takes too long, into an ordinary error.
#[derive(Clone, Copy, Debug)]
pub struct GuardLayer {
    timeout: Duration,
}

impl GuardLayer {
    /// Cancels a call after `timeout`. Waiting for the service to be ready does not count.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }
}

impl<S> Layer<S> for GuardLayer {
    type Service = Guarded<S>;

    fn layer(&self, inner: S) -> Guarded<S> {
        Guarded { inner, timeout: self.timeout }
    }
}

/// The service of [`GuardLayer`].
#[derive(Clone, Debug)]
pub struct Guarded<S> {
    inner: S,
    timeout: Duration,
}

impl<S> Service<Entry> for Guarded<S>
where
    S: Service<Entry, Error: Into<BoxError>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        caught(|| self.inner.poll_ready(cx))?.map_err(Into::into)
    }

    fn call(&mut self, entry: Entry) -> Self::Future {
        let timeout = self.timeout;
        let call = caught(|| self.inner.call(entry));
        Box::pin(async move { guard(timeout, call?).await })
    }
}

/// What the layer does to a call, for one that is no tower service.
pub(crate) async fn guard<T, E: Into<BoxError>>(
    timeout: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, BoxError> {
    match tokio::time::timeout(timeout, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(result) => result.map_err(panicked)?.map_err(Into::into),
        Err(_) => Err(format!("the handler did not finish in {timeout:?}").into()),
    }
}

pub(crate) fn caught<T>(call: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(call)).map_err(panicked)
}

fn panicked(panic: Box<dyn Any + Send>) -> BoxError {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or_else(|| panic.downcast_ref::<&str>().copied());
    format!("the handler panicked: {}", message.unwrap_or("no message")).into()
}
