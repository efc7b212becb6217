use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_outbox::internal::lock;
use tokio::time::Instant;

/// tokio's clock, which a test can put forward. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Arc<Mutex<Duration>>);

impl Clock {
    pub(crate) fn now(&self) -> Instant {
        Instant::now() + *lock(&self.0)
    }

    pub(crate) fn advance(&self, time: Duration) {
        *lock(&self.0) += time;
    }
}
