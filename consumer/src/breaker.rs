use std::{
    collections::HashSet,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sendoff_outbox::internal::lock;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::turn::step_aside;

/// Pauses a handler that fails on everything, as it does when something it depends on is down.
///
/// While the breaker is open, one message at a time probes, and failures spend no attempt. The first
/// success closes it.
#[derive(Clone, Copy, Debug)]
pub struct Breaker {
    pub(crate) messages: usize,
    pub(crate) probe_interval: Duration,
}

impl Breaker {
    /// Opens when this many different messages have failed with no success between them.
    pub const fn new(messages: usize, probe_interval: Duration) -> Self {
        Self { messages, probe_interval }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::new(20, Duration::from_secs(1))
    }
}

/// One handler's breaker.
#[derive(Debug)]
pub(crate) struct Circuit {
    settings: Breaker,
    /// Spares a run of successes the locks.
    has_failures: AtomicBool,
    failing: Mutex<HashSet<String>>,
    open_since_error: watch::Sender<Option<String>>,
    next_probe: tokio::sync::Mutex<Instant>,
}

impl Circuit {
    pub(crate) fn new(settings: Breaker) -> Self {
        Self {
            settings,
            has_failures: AtomicBool::new(false),
            failing: Mutex::default(),
            open_since_error: watch::Sender::new(None),
            next_probe: Instant::now().into(),
        }
    }

    /// The error that opened it, while it is open.
    pub(crate) fn problem(&self) -> Option<String> {
        self.open_since_error.borrow().clone()
    }

    /// How long a message that failed as a probe stays away, so that others get their turn.
    pub(crate) fn rest(&self) -> Duration {
        self.settings.probe_interval * 30
    }

    /// Waits until the handler may be called. Returns `None` if the consumer stops meanwhile.
    pub(crate) async fn admit(&self) -> Option<()> {
        if !self.has_failures.load(Relaxed) || self.open_since_error.borrow().is_none() {
            return Some(());
        }
        let mut state = self.open_since_error.subscribe();
        let turn_to_probe = async {
            let mut next_probe = self.next_probe.lock().await;
            sleep_until(*next_probe).await;
            *next_probe = Instant::now() + self.settings.probe_interval;
        };
        let wait = async {
            tokio::select! {
                _ = state.wait_for(Option::is_none) => {}
                () = turn_to_probe => {}
            }
        };
        step_aside(Box::pin(wait)).await
    }

    pub(crate) fn succeeded(&self) {
        if self.has_failures.load(Relaxed) {
            let mut failing = lock(&self.failing);
            failing.clear();
            self.has_failures.store(false, Relaxed);
            if self.open_since_error.send_replace(None).is_some() {
                tracing::info!("the breaker has closed");
            }
        }
    }

    /// Returns whether the breaker is open.
    pub(crate) fn failed(&self, id: &str, error: &str) -> bool {
        let mut failing = lock(&self.failing);
        if failing.len() < self.settings.messages {
            self.has_failures.store(true, Relaxed);
            failing.insert(id.to_owned());
            if failing.len() == self.settings.messages {
                tracing::warn!(error, "the breaker has opened; messages wait for a success");
                self.open_since_error.send_replace(Some(error.to_owned()));
            }
        }
        failing.len() == self.settings.messages
    }
}
