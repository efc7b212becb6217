use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use sendoff_outbox::{Backoff, BoxError, Entry, internal::describe};
use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt};

use crate::{Cause, DeliveryOutcome, PermanentError, Reason, turn::step_aside};

/// Calls a handler until it succeeds, fails for good or runs out of retries, and gives the verdict.
#[derive(Clone, Copy, Debug)]
pub struct RetryLayer {
    retries: u32,
    backoff: Backoff,
}

impl RetryLayer {
    /// Three retries mean up to four calls.
    pub fn new(retries: u32, backoff: Backoff) -> Self {
        Self { retries, backoff }
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retrying<S>;

    fn layer(&self, inner: S) -> Retrying<S> {
        Retrying { inner, policy: *self }
    }
}

/// The service of [`RetryLayer`]. It is always ready: each attempt waits for the inner service.
#[derive(Clone, Debug)]
pub struct Retrying<S> {
    inner: S,
    policy: RetryLayer,
}

impl<S> Service<Entry> for Retrying<S>
where
    S: Service<Entry, Response = (), Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    type Response = DeliveryOutcome;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<DeliveryOutcome, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, entry: Entry) -> Self::Future {
        let (inner, RetryLayer { retries, backoff }) = (self.inner.clone(), self.policy);
        Box::pin(async move {
            let mut attempts = 0_u32;
            loop {
                attempts = attempts.saturating_add(1);
                let attempt = inner.clone().oneshot(entry.clone());
                let Err(error) = attempt.await.map_err(Into::<BoxError>::into) else {
                    return Ok(DeliveryOutcome::ack(entry));
                };
                let text = describe(&*error);
                let is_permanent = PermanentError::is_in(&*error);
                if is_permanent || attempts > retries {
                    tracing::Span::current().record("otel.status_code", "error");
                    let reason =
                        if is_permanent { Reason::HandlerReject } else { Reason::RetryExhausted };
                    return Ok(DeliveryOutcome::reject(entry, Cause::new(reason, &text, attempts)));
                }
                tracing::warn!(
                    id = entry.id(),
                    attempts,
                    error = text,
                    "the handler will be tried again"
                );
                if step_aside(sleep(backoff.delay(attempts))).await.is_none() {
                    let cause = Cause::new(Reason::Shutdown, &text, attempts);
                    return Ok(DeliveryOutcome::requeue(entry, cause));
                }
            }
        })
    }
}
