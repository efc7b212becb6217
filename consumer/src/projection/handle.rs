use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use sendoff_outbox::{Backoff, Error, Health, Token};
use tokio::time::{sleep, timeout};

use super::{
    Command, Fault, Phase, ProjectionStatus, Strategy,
    coordinator::{Control, Work},
    state::{Rebuild, State},
};

const POLLS: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(100));

/// Watches and steers a projection. It acts through the database, so it works on any replica,
/// whether or not that one runs its [`Coordinator`](super::Coordinator). Cheap to clone.
#[derive(Clone)]
pub struct CoordinatorHandle {
    pub(super) control: Arc<Control>,
    pub(super) work: Arc<dyn Work>,
}

impl CoordinatorHandle {
    /// The phase, without I/O. While the coordinator runs, it is at most half a second old.
    pub fn phase(&self) -> Phase {
        self.control.seen.borrow().phase()
    }

    /// Whether readers see a whole model, as recently as [`phase`](Self::phase). Answer 503 if not.
    pub fn is_whole(&self) -> bool {
        self.control.seen.borrow().is_whole()
    }

    /// The projection's checks, without I/O. Being behind, stuck or rebuilt is degraded, never unready.
    pub fn health(&self) -> Health {
        self.control.health()
    }

    /// Reads where the projection stands.
    pub async fn status(&self) -> Result<ProjectionStatus, Error> {
        self.control.status().await
    }

    /// Waits until the model is whole and has got past the entry, whose transaction must have
    /// committed. Fails with [`Error::WaitTimedOut`] otherwise.
    pub async fn wait_for(&self, token: &Token, patience: Duration) -> Result<(), Error> {
        let control = &self.control;
        let wait = async {
            let mut position = None;
            for polls in 1.. {
                if position.is_none() {
                    position = control.store.position_of(token.id()).await?;
                }
                let stored = control.load().await?;
                if stored.is_whole() && position.is_some_and(|position| position <= stored.position)
                {
                    break;
                }
                sleep(POLLS.delay(polls)).await;
            }
            Ok(())
        };
        timeout(patience, wait)
            .await
            .unwrap_or_else(|_| Err(Error::WaitTimedOut(control.name.clone())))
    }

    /// Asks for a rebuild when awaited: in a shadow if the projection has a table, and otherwise in
    /// place. Fails with [`Error::RebuildRunning`] if there is one already.
    pub fn rebuild(&self) -> RebuildRequest {
        RebuildRequest { handle: self.clone(), request: Rebuild::default() }
    }

    /// Gives up a shadow rebuild, which leaves the live rows as they are.
    pub async fn cancel_rebuild(&self) -> Result<(), Error> {
        self.command(Command::CancelRebuild).await
    }

    /// Tries the event at fault again.
    pub async fn restart(&self) -> Result<(), Error> {
        self.command(Command::Restart).await
    }

    /// Goes on without the event at fault, which must be the one at `position`, and records it. A
    /// later rebuild tries it again.
    pub async fn skip(&self, position: u64) -> Result<(), Error> {
        self.command(Command::Skip(position)).await
    }

    /// The first `limit` events that were skipped or set aside.
    pub async fn skipped(&self, limit: usize) -> Result<Vec<Fault>, Error> {
        self.control.store.skipped(&self.control.name, limit).await
    }

    /// Stops the coordinator's work on all replicas, within a batch. Inline handlers go on.
    pub async fn pause(&self) -> Result<(), Error> {
        self.command(Command::Pause).await
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self) -> Result<(), Error> {
        self.command(Command::Resume).await
    }

    async fn command(&self, command: Command) -> Result<(), Error> {
        self.control.update(|state| command.apply(&self.control.name, state)).await.map(drop)
    }
}

/// A rebuild to ask for. Awaiting it does so.
#[derive(Debug)]
#[must_use = "the rebuild is asked for when this is awaited"]
pub struct RebuildRequest {
    handle: CoordinatorHandle,
    request: Rebuild,
}

impl RebuildRequest {
    /// Empties the live model and fills it again, instead of using a shadow.
    pub fn in_place(mut self) -> Self {
        self.request.strategy = Some(Strategy::InPlace);
        self
    }

    /// Rebuilds only this tenant's rows.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.request.tenant = Some(tenant.into());
        self
    }
}

impl IntoFuture for RebuildRequest {
    type Output = Result<Rebuilding, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { handle: CoordinatorHandle { control, work }, request } = self;
        Box::pin(async move {
            let (in_place, tenant) = (request.strategy.is_some(), request.tenant.clone());
            let command = Command::Rebuild { in_place, tenant };
            let ask = |state: &mut State| command.apply(&control.name, state);
            let mut state = control.load().await?.state;
            ask(&mut state)?;
            work.plan(&state, &request).await?;
            let finished_before = control.update(ask).await?.state.rebuilds_finished;
            Ok(Rebuilding { control, finished_before })
        })
    }
}

/// A rebuild that was accepted. It goes on whether or not this is kept.
pub struct Rebuilding {
    control: Arc<Control>,
    finished_before: u64,
}

impl Rebuilding {
    /// Waits until the rebuild has finished. Fails if it is given up, or halts at an event.
    pub async fn finished(&self) -> Result<(), Error> {
        for polls in 1.. {
            let state = self.control.load().await?.state;
            let problem = match state.rebuild {
                _ if state.rebuilds_finished > self.finished_before => break,
                None => Some(format!("was not rebuilt: {}", state.last_error.unwrap_or_default())),
                Some(rebuild) => (rebuild.fault.filter(|fault| fault.is_permanent && !fault.skip))
                    .map(|fault| format!("has halted its rebuild on {fault}")),
            };
            problem.map_or(Ok(()), |problem| Err(self.control.error(problem)))?;
            sleep(POLLS.delay(polls)).await;
        }
        Ok(())
    }
}

impl fmt::Debug for CoordinatorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CoordinatorHandle").field(&self.control.name).finish()
    }
}

impl fmt::Debug for Rebuilding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rebuilding").field(&self.control.name).finish()
    }
}
