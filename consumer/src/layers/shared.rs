use std::{
    pin::Pin,
    sync::{Arc, Mutex as SyncMutex, PoisonError},
    task::{Context, Poll, ready},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, MaybeDone, maybe_done},
};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tower::Service;

/// Lets deliveries share one service, so that middleware which cannot be cloned, such as a rate
/// limit, fits and applies to them all. The lock is held only from `poll_ready` to `call`.
pub(crate) struct Shared<S> {
    service: Arc<Mutex<S>>,
    // The mutex only makes the future `Sync`, and is never locked.
    lock: SyncMutex<Option<Locking<S>>>,
}

type Locking<S> = MaybeDone<BoxFuture<'static, OwnedMutexGuard<S>>>;

impl<S> Shared<S> {
    pub(crate) fn new(service: S) -> Self {
        Self { service: Arc::new(Mutex::new(service)), lock: SyncMutex::default() }
    }
}

impl<S> Clone for Shared<S> {
    fn clone(&self) -> Self {
        Self { service: self.service.clone(), lock: SyncMutex::default() }
    }
}

impl<S: Service<R> + Send + 'static, R> Service<R> for Shared<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let lock = self.lock.get_mut().unwrap_or_else(PoisonError::into_inner);
        let lock =
            lock.get_or_insert_with(|| maybe_done(self.service.clone().lock_owned().boxed()));
        ready!(lock.poll_unpin(cx));
        Pin::new(lock).output_mut().map_or(Poll::Pending, |service| service.poll_ready(cx))
    }

    fn call(&mut self, request: R) -> S::Future {
        match self.lock.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            Some(MaybeDone::Done(mut service)) => service.call(request),
            _ => panic!("a service must be ready before it is called"),
        }
    }
}
