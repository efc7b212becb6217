//! What sendoff does when processes die and servers fail.

mod broker_limits;
mod chaos;
mod failover;
mod limits;
mod processes;
mod redis_layouts;
mod servers;

use tokio::sync::{Mutex, MutexGuard};

/// These tests take the shared servers down, so they run one at a time. Each starts with all
/// servers up, however the last one ended.
async fn servers_to_oneself() -> MutexGuard<'static, bool> {
    static IS_FIRST: Mutex<bool> = Mutex::const_new(true);
    let mut turn = IS_FIRST.lock().await;
    // What other tests have left would make each restart take many seconds.
    let command = if std::mem::take(&mut *turn) { "wipe" } else { "start" };
    for server in ["postgres", "redis", "rabbitmq", "nats"] {
        sendoff_tests::dev(&[command, server]).await;
    }
    turn
}
