//! The samples behind the overview's charts. They are taken only while someone has looked of late.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use sendoff_operations::{Operator, Overview};
use sendoff_outbox::internal::lock;
use tokio::time::{Instant, sleep};

const INTERVAL: Duration = Duration::from_secs(2);
const KEPT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) at: Instant,
    pub(crate) written: u64,
    pub(crate) backlog: u64,
    pub(crate) lag_seconds: f64,
}

pub(crate) struct History {
    operator: Operator,
    samples: Mutex<VecDeque<Sample>>,
    /// `None` while nothing samples.
    last_look: Mutex<Option<Instant>>,
}

impl History {
    pub(crate) fn new(operator: Operator) -> Arc<Self> {
        Arc::new(Self { operator, samples: Mutex::default(), last_look: Mutex::default() })
    }

    /// The last ten minutes' samples, oldest first.
    pub(crate) fn look(self: &Arc<Self>, now: &Overview) -> Vec<Sample> {
        if lock(&self.last_look).replace(Instant::now()).is_none() {
            lock(&self.samples).clear();
            self.add(now);
            tokio::spawn(keep_sampling(Arc::downgrade(self)));
        }
        lock(&self.samples).iter().copied().collect()
    }

    fn add(&self, overview: &Overview) {
        let lags = overview.followers.iter().filter_map(|it| it.lag_seconds);
        let mut samples = lock(&self.samples);
        samples.retain(|sample| sample.at.elapsed() < KEPT);
        samples.push_back(Sample {
            at: Instant::now(),
            written: overview.written,
            backlog: overview.outbox.pending + overview.outbox.claiming,
            lag_seconds: lags.fold(0.0, f64::max),
        });
    }
}

async fn keep_sampling(history: Weak<History>) {
    loop {
        sleep(INTERVAL).await;
        let Some(history) = history.upgrade() else { return };
        if lock(&history.last_look).take_if(|look| look.elapsed() > KEPT).is_some() {
            return;
        }
        // The page itself shows any error.
        if let Ok(overview) = history.operator.journal_overview(None).await {
            history.add(&overview);
        }
    }
}
