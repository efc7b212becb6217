use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::{Batch, Head, Position, follower::Shared};
use crate::{Error, Measurement, PollPhase};

const QUICKEST_POLL: Duration = Duration::from_millis(1);
/// Under steady load, resting a little per entry makes for fewer and larger cuts.
const REST_PER_ENTRY: Duration = Duration::from_micros(250);
const LONGEST_REST: Duration = Duration::from_millis(10);

/// A batch, and when the poll that found it began.
#[derive(Debug)]
pub struct Polled {
    /// What was read.
    pub batch: Batch,
    /// When the poll began.
    pub began: Instant,
}

/// Cuts and reads from `position` on, one batch ahead of the receiver, until an error.
pub(super) async fn read_on(
    follower: Arc<Shared>,
    mut position: Position,
    batches: mpsc::Sender<Polled>,
) -> Result<Infallible, Error> {
    let Shared { journal, settings, polls, .. } = &*follower;
    let wakeups = journal.wakeups();
    let mut emitted = wakeups.signals().emitted.subscribe();
    let mut committed = wakeups.signals().committed.subscribe();
    let mut head = Head { position, more: true };
    let mut pause = QUICKEST_POLL;
    loop {
        let began = Instant::now();
        if position >= head.position {
            committed.mark_unchanged();
            head = polls.observe(journal.cut().await)?;
        }
        let mut found = 0;
        if position < head.position {
            let batch = polls.observe(journal.read(position, settings.read_limit).await)?;
            (position, found, pause) = (batch.through, batch.records.len(), QUICKEST_POLL);
            let duration = began.elapsed();
            settings
                .metrics
                .record(Measurement::PollDuration { phase: PollPhase::Claim, duration });
            if batches.send(Polled { batch, began }).await.is_err() {
                // The work is ending, and with it this task.
                return std::future::pending().await;
            }
        }
        settings.metrics.record(Measurement::BatchSize { entries: found as u64 });
        if position < head.position || (head.more && found > 0) {
            continue;
        }

        if found > 1 {
            sleep((REST_PER_ENTRY * found as u32).min(LONGEST_REST)).await;
        }
        if head.more {
            pause = QUICKEST_POLL;
        }
        let mut next_poll = Instant::now() + pause;
        pause = (pause * 2).min(settings.poll_interval);
        loop {
            tokio::select! {
                () = sleep_until(next_poll) => break,
                _ = committed.changed() => break,
                // We do not see that transaction commit, so a spell of quick polls starts.
                _ = emitted.changed() => {
                    next_poll = next_poll.min(Instant::now() + QUICKEST_POLL);
                    pause = QUICKEST_POLL;
                }
            }
        }
    }
}
