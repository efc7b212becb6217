//! What can befall one simulated process.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff::Error;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use crate::ledger::Ledger;

/// Up to this many milliseconds, with short ones much likelier.
pub(crate) fn some_time(most: u64) -> Duration {
    Duration::from_millis((most as f64).powf(fastrand::f64()) as u64)
}

#[derive(Clone)]
pub(crate) struct Fate {
    pub(crate) ledger: Ledger,
    pub(crate) name: Arc<str>,
    is_dead: watch::Sender<bool>,
    thaws_at: Arc<Mutex<Instant>>,
}

impl Fate {
    pub(crate) fn new(ledger: &Ledger, name: String) -> Self {
        let thaws_at = Arc::new(Mutex::new(Instant::now()));
        Self { ledger: ledger.clone(), name: name.into(), is_dead: <_>::default(), thaws_at }
    }

    /// From now on, nothing that the process does has any effect, its clean-up included.
    pub(crate) fn die(&self) {
        self.is_dead.send_replace(true);
    }

    pub(crate) async fn death(&self) {
        let _ = self.is_dead.subscribe().wait_for(|is_dead| *is_dead).await;
    }

    /// A call that may fail before it has its effect, or after.
    pub(crate) async fn call<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.hazard(what).await?;
        let result = call.await;
        self.hazard(what).await.and(result)
    }

    pub(crate) async fn hazard(&self, what: &str) -> Result<(), Error> {
        let fault = self.ledger.strikes().then(|| match fastrand::u8(..10) {
            0 => "dies",
            1 => "freezes",
            2..6 => "fails",
            _ => "is slow",
        });
        self.ledger.trace(format_args!("{} {what} {}", self.name, fault.unwrap_or_default()));
        match fault {
            Some("dies") => self.die(),
            Some("freezes") => {
                *self.thaws_at.lock().unwrap() =
                    Instant::now() + Duration::from_secs(fastrand::u64(..45));
            }
            Some("is slow") => sleep(some_time(5000)).await,
            _ if fastrand::bool() => tokio::task::yield_now().await,
            _ => {}
        }
        let thaws_at = *self.thaws_at.lock().unwrap();
        if thaws_at > Instant::now() {
            sleep_until(thaws_at).await;
        }
        if *self.is_dead.borrow() {
            pending::<()>().await;
        }
        if fault == Some("fails") { Err(Error::unreachable("a server", "a fault")) } else { Ok(()) }
    }
}
