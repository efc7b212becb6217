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
async fn servers_to_oneself() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    for server in ["postgres", "redis", "rabbitmq", "nats"] {
        sendoff_tests::dev(&["start", server]).await;
    }
    turn
}
