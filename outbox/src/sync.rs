use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc::Receiver;

/// Locks a mutex whose contents stay valid even if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes the tower service that was polled ready, and leaves a clone in its place.
pub fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

/// Waits for items, and takes up to `most`. Returns `false` once the senders are gone.
pub async fn gather<T>(queue: &mut Receiver<T>, items: &mut Vec<T>, most: usize) -> bool {
    if queue.recv_many(items, most).await == 0 {
        return false;
    }
    // Tasks that were woken together with the first get to add theirs.
    tokio::task::yield_now().await;
    let room = most.saturating_sub(items.len());
    items.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
    true
}
