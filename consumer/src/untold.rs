//! Failures that the broker never heard of, because it had taken the message back.
//!
//! Without them, a handler that always outlasts its connection would start at attempt 1 for ever.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sendoff_outbox::internal::lock;
use tokio::time::Instant;

use crate::{Cause, Disposition};

/// More are forgotten, which costs them one more round of attempts.
const MOST: usize = 10_000;
/// By then another replica has had the message, and it may be back as a redriven one.
const KEPT: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(crate) struct Untold {
    /// Spares most deliveries the lock.
    has_any: AtomicBool,
    verdicts: Mutex<HashMap<String, (Disposition, Cause, Instant)>>,
}

impl Untold {
    pub(crate) fn note(&self, id: &str, disposition: Disposition, cause: Cause) {
        let mut verdicts = lock(&self.verdicts);
        if verdicts.len() >= MOST {
            verdicts.clear();
        }
        verdicts.insert(id.to_owned(), (disposition, cause, Instant::now()));
        self.has_any.store(true, Relaxed);
    }

    pub(crate) fn take(&self, id: &str) -> Option<(Disposition, Cause)> {
        let mut verdicts = self.has_any.load(Relaxed).then(|| lock(&self.verdicts))?;
        let (disposition, cause, noted_at) = verdicts.remove(id)?;
        self.has_any.store(!verdicts.is_empty(), Relaxed);
        (noted_at.elapsed() < KEPT).then_some((disposition, cause))
    }
}
