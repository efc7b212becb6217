//! A delivery's share of its consumer's concurrency. A layer that waits gives its place to another
//! delivery meanwhile, and learns of a shutdown. Outside a consumer, a wait is only a wait.

use std::sync::{Arc, Mutex};

use sendoff_outbox::internal::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

tokio::task_local! {
    static TURN: Arc<Turn>;
}

/// The places that one consumer's deliveries take turns in.
pub(crate) struct Places {
    free: Arc<Semaphore>,
    closed: CancellationToken,
}

struct Turn {
    places: Arc<Places>,
    place: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Places {
    pub(crate) fn new(concurrency: usize) -> Arc<Self> {
        Arc::new(Self {
            free: Arc::new(Semaphore::new(concurrency)),
            closed: CancellationToken::new(),
        })
    }

    /// Ends every wait, and starts no more work.
    pub(crate) fn close(&self) {
        self.free.close();
        self.closed.cancel();
    }

    /// Runs `work` once there is a place for it, or not at all if the places close first.
    pub(crate) async fn take_turn<T>(self: &Arc<Self>, work: impl Future<Output = T>) -> Option<T> {
        let place = Mutex::new(Some(self.free.clone().acquire_owned().await.ok()?));
        Some(TURN.scope(Arc::new(Turn { places: self.clone(), place }), work).await)
    }
}

/// Awaits `wait` without holding a place. Returns `None` if the consumer stops meanwhile.
pub(crate) async fn step_aside<T>(wait: impl Future<Output = T>) -> Option<T> {
    let Ok(turn) = TURN.try_with(Arc::clone) else { return Some(wait.await) };
    drop(lock(&turn.place).take());
    let value = turn.places.closed.run_until_cancelled(wait).await?;
    let place = turn.places.free.clone().acquire_owned().await.ok()?;
    *lock(&turn.place) = Some(place);
    Some(value)
}
