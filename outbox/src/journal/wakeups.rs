use std::sync::Arc;

use tokio::sync::watch;

/// Hints from writers to followers. Polling alone is always correct; these only shorten the wait.
#[derive(Clone, Debug, Default)]
pub struct Wakeups(Arc<Signals>);

#[derive(Debug, Default)]
pub(super) struct Signals {
    pub(super) emitted: watch::Sender<()>,
    pub(super) committed: watch::Sender<()>,
    pub(super) released: watch::Sender<()>,
}

impl Wakeups {
    /// An entry was written, and its transaction will probably commit soon.
    pub fn emitted(&self) {
        self.0.emitted.send_replace(());
    }

    /// A transaction with entries has committed.
    pub fn committed(&self) {
        self.0.committed.send_replace(());
    }

    /// A lease was given up.
    pub fn released(&self) {
        self.0.released.send_replace(());
    }

    pub(super) fn signals(&self) -> &Signals {
        &self.0
    }
}
