//! What the holder of the lease does on the side. A failure here never stops publishing.

use std::{convert::Infallible, sync::atomic::Ordering, time::Duration};

use sendoff_outbox::{Error, Measurement};
use tokio::time::{Instant, sleep, timeout};

use crate::relay::Shared;

const PRUNE_INTERVALS: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(60));
/// Between steps of pruning, to leave the database to others.
const PRUNE_PAUSE: Duration = Duration::from_millis(10);
const SAMPLE_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

pub(crate) async fn keep_pruning(relay: &Shared) -> Infallible {
    let Some(retention) = relay.policy.retention else { return std::future::pending().await };
    loop {
        if let Err(error) = relay.prunes.observe(prune(relay, retention).await) {
            tracing::warn!(relay = relay.name, %error, "pruning failed");
        }
        sleep(retention.clamp(PRUNE_INTERVALS.0, PRUNE_INTERVALS.1)).await;
    }
}

async fn prune(relay: &Shared, retention: Duration) -> Result<(), Error> {
    let mut after = 0;
    loop {
        let step = relay.store.prune(&relay.name, retention, after).await?;
        if step.entries > 0 {
            relay.metrics.record(Measurement::Cleaned { count: step.entries });
        }
        let Some(next) = step.continue_after else { return Ok(()) };
        after = next;
        sleep(PRUNE_PAUSE).await;
    }
}

pub(crate) async fn keep_sampling(relay: &Shared) -> Infallible {
    loop {
        let began = Instant::now();
        match relay.store.status(&relay.name).await {
            Ok(status) => {
                relay.dead.store(status.dead, Ordering::Relaxed);
                relay.metrics.record(Measurement::PendingDepth { count: status.pending });
            }
            Err(error) => tracing::warn!(relay = relay.name, %error, "counting entries failed"),
        }
        // Counting a large backlog is slow, and must stay a small share of the database's work.
        sleep(SAMPLE_INTERVALS.0.max(began.elapsed() * 20)).await;
        let _ = timeout(SAMPLE_INTERVALS.1, relay.dead_changed.notified()).await;
    }
}
