use std::time::Duration;

use sendoff_outbox::{Backoff, Error};
use tokio::time::{Instant, sleep};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// Requeueing runs the handler again, so a copy waits this long for the broker first.
const PATIENCE: Duration = Duration::from_secs(300);

/// Sends a dead letter or a delayed copy, until the broker confirms it or takes the original back.
pub async fn insist<F: Future<Output = Result<(), Error>>>(
    group: &str,
    send: impl Fn() -> F,
    is_taken_back: impl Fn() -> bool,
) -> Result<(), Error> {
    let (began, mut failures) = (Instant::now(), 0);
    while !is_taken_back() {
        match send().await {
            Err(error) if began.elapsed() < PATIENCE => {
                tracing::warn!(group, %error, "a message's copy waits for the broker");
            }
            result => return result,
        }
        failures += 1;
        sleep(RETRIES.delay(failures)).await;
    }
    Err(Error::backend("settling a delivery", "the broker has taken it back"))
}
