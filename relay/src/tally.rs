use sendoff_outbox::{Measurement, Metrics, RelayOutcome};

/// Outcomes that are not saved yet. They are reported on drop: as they are once
/// [`saved`](Self::saved), and otherwise as work that the next holder of the lease repeats.
pub(crate) struct Tally {
    metrics: Metrics,
    counts: Vec<(RelayOutcome, u64)>,
    saved: bool,
}

impl Tally {
    pub(crate) fn new(metrics: Metrics) -> Self {
        Self { metrics, counts: Vec::new(), saved: false }
    }

    pub(crate) fn count(&mut self, outcome: RelayOutcome) {
        match self.counts.iter_mut().find(|(counted, _)| *counted == outcome) {
            Some((_, count)) => *count += 1,
            None => self.counts.push((outcome, 1)),
        }
    }

    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.metrics.clone()))
    }

    pub(crate) fn saved(mut self) {
        self.saved = true;
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        for &(outcome, count) in &self.counts {
            let outcome = match outcome {
                outcome if self.saved => outcome,
                RelayOutcome::Published => RelayOutcome::Skipped,
                _ => RelayOutcome::Lost,
            };
            self.metrics.record(Measurement::Relayed { outcome, count });
        }
    }
}
