//! A delivery's share of its consumer's concurrency. A layer that waits gives its place to another
//! delivery meanwhile, and learns when its flow ends. Outside a consumer, a wait is only a wait.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use sendoff_outbox::internal::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

tokio::task_local! {
    static TURN: Arc<Turn>;
}

/// The places that one flow's deliveries take turns in.
pub(crate) struct Places {
    free: Arc<Semaphore>,
    closed: CancellationToken,
}

struct Turn {
    places: Arc<Places>,
    place: Mutex<Option<OwnedSemaphorePermit>>,
    goes_alone: AtomicBool,
}

impl Places {
    /// `free` outlasts the flow, as its running handlers do.
    pub(crate) fn new(free: Arc<Semaphore>) -> Arc<Self> {
        Arc::new(Self { free, closed: CancellationToken::new() })
    }

    /// Ends every wait, and starts no more work.
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Awaits `wait`, unless the places close first.
    pub(crate) async fn while_open<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        self.closed.run_until_cancelled(wait).await.filter(|_| !self.is_closed())
    }

    /// Runs `work` once there is a place for it, or not at all if the places close first.
    pub(crate) async fn take_turn<T>(self: &Arc<Self>, work: impl Future<Output = T>) -> Option<T> {
        let place = Mutex::new(Some(self.place().await?));
        Some(
            TURN.scope(
                Arc::new(Turn { places: self.clone(), place, goes_alone: false.into() }),
                work,
            )
            .await,
        )
    }

    async fn place(&self) -> Option<OwnedSemaphorePermit> {
        self.while_open(self.free.clone().acquire_owned()).await?.ok()
    }
}

/// Awaits `wait` without holding a place. Returns `None` if the flow ends meanwhile.
pub(crate) async fn step_aside<T>(wait: impl Future<Output = T>) -> Option<T> {
    let Ok(turn) = TURN.try_with(Arc::clone) else { return Some(wait.await) };
    leave_place();
    let value = turn.places.while_open(wait).await?;
    let place = turn.places.place().await?;
    *lock(&turn.place) = Some(place);
    Some(value)
}

pub(crate) fn leave_place() {
    let _ = TURN.try_with(|turn| lock(&turn.place).take());
}

/// Notes that this delivery's batch has failed it, so that its next call is its own and costs no attempt.
pub(crate) fn go_alone() {
    let _ = TURN.try_with(|turn| turn.goes_alone.store(true, Relaxed));
}

pub(crate) fn goes_alone() -> bool {
    TURN.try_with(|turn| turn.goes_alone.load(Relaxed)).unwrap_or(false)
}
