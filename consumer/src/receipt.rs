use std::{sync::Arc, time::Duration};

use sendoff_outbox::Backoff;
use tokio::{
    sync::MutexGuard,
    time::{Instant, sleep},
};

use crate::{ClaimPolicy, Ticket, layers::claim::Claims};

const COMMIT_RETRIES: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// A held claim. Dropping it releases the claim, so that only a death leaves one abandoned.
pub(crate) struct Receipt {
    claims: Arc<Claims>,
    ticket: Option<Ticket>,
    _alone: Option<MutexGuard<'static, ()>>,
}

impl Receipt {
    pub(crate) fn new(
        claims: Arc<Claims>,
        ticket: Ticket,
        alone: Option<MutexGuard<'static, ()>>,
    ) -> Self {
        Self { claims, ticket: Some(ticket), _alone: alone }
    }

    /// Renews the lease until it is lost, and then says how.
    pub(crate) async fn keep_renewing(&self) -> String {
        let (Claims { claimer, settings, .. }, Some(ticket)) = (&*self.claims, &self.ticket) else {
            return std::future::pending().await;
        };
        let Some(interval) = settings.renewal() else { return std::future::pending().await };
        let mut renewed_at = Instant::now();
        loop {
            sleep(interval).await;
            let asked_at = Instant::now();
            match claimer.renew(ticket, settings.lease).await {
                Ok(true) => renewed_at = asked_at,
                Ok(false) => return "the claim has passed to another delivery".to_owned(),
                Err(error)
                    if settings.policy == ClaimPolicy::FailClosed
                        && renewed_at.elapsed() >= settings.lease =>
                {
                    return format!("the claim has lapsed: {error}");
                }
                Err(error) => tracing::warn!(key = ticket.key, %error, "renewing a claim failed"),
            }
        }
    }

    /// The handler's work is done, so this keeps trying for as long as a lease lasts.
    pub(crate) async fn commit(&mut self) -> Result<(), String> {
        let Some(ticket) = &self.ticket else { return Ok(()) };
        let Claims { claimer, settings, .. } = &*self.claims;
        let (mut failures, mut give_up_at) = (0, None);
        loop {
            match claimer.commit(ticket, settings.remember).await {
                Ok(true) => break,
                Ok(false) => return Err("the claim was lost before its commit".to_owned()),
                Err(error) => {
                    if Instant::now()
                        >= *give_up_at.get_or_insert_with(|| Instant::now() + settings.lease)
                    {
                        return Err(format!("the claim could not be committed: {error}"));
                    }
                    failures += 1;
                    sleep(COMMIT_RETRIES.delay(failures)).await;
                }
            }
        }
        self.ticket = None;
        Ok(())
    }

    /// Does nothing after a commit.
    pub(crate) async fn release(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            release(self.claims.clone(), ticket).await;
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(release(self.claims.clone(), ticket));
        }
    }
}

async fn release(claims: Arc<Claims>, ticket: Ticket) {
    if let Err(error) = claims.claimer.release(&ticket).await {
        tracing::warn!(key = ticket.key, %error, "leaving a claim to lapse");
    }
}
