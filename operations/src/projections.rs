use std::{collections::BTreeSet, sync::Arc};

use sendoff_consumer::{
    internal::Remote,
    projection::{Command, Fault, Phase, Strategy},
};
use sendoff_outbox::Error;
use serde::Serialize;
use serde_json::json;

use crate::{Follower, Kind, Operator, Time};

/// Where a projection stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProjectionView {
    /// Its name.
    pub name: String,
    /// `async`, `inline` or `side_effects`.
    pub mode: &'static str,
    /// Its definition's version.
    pub version: u32,
    /// The types that it takes.
    pub event_types: BTreeSet<String>,
    /// Its table.
    pub table: Option<String>,
    /// Whether a replica holds its lease.
    pub running: bool,
    /// Its phase.
    pub phase: Phase,
    /// Whether readers see a whole model.
    pub is_whole: bool,
    /// Whether a person has paused it.
    pub is_paused: bool,
    /// Its checkpoint.
    pub position: u64,
    /// How many entries, of any type, lie past that.
    pub pending_events: u64,
    /// The age of the next event to apply.
    pub lag_seconds: f64,
    /// The event that it, or its rebuild, cannot get past.
    pub fault: Option<Fault>,
    /// Why its model cannot be trusted until a rebuild.
    pub needs_rebuild: Option<String>,
    /// The rebuild that is requested or running.
    pub rebuild: Option<RebuildView>,
    /// How many rebuilds have finished.
    pub rebuilds_finished: u64,
    /// When the last one did.
    pub last_rebuild_at: Option<Time>,
    /// Why the last one was given up, if it was.
    pub last_error: Option<String>,
}

/// Where a rebuild stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RebuildView {
    /// Where it writes, once that is settled.
    pub strategy: Option<Strategy>,
    /// The one tenant that it is for.
    pub tenant: Option<String>,
    /// How far it has got.
    pub position: u64,
    /// The journal's head when it began.
    pub until: u64,
    /// The event that it cannot get past.
    pub fault: Option<Fault>,
}

impl ProjectionView {
    /// The one word that matters most: `stuck`, `paused`, `needs_rebuild`, `not_running`, or its phase.
    pub fn standing(&self) -> String {
        match self {
            Self { fault: Some(_), .. } => "stuck".to_owned(),
            Self { is_paused: true, .. } => "paused".to_owned(),
            Self { running: false, .. } => "not_running".to_owned(),
            Self { needs_rebuild: Some(_), rebuild: None, .. } => "needs_rebuild".to_owned(),
            _ => self.phase.to_string(),
        }
    }
}

impl Operator {
    /// Every projection.
    pub async fn projections(&self) -> Result<Vec<ProjectionView>, Error> {
        self.views(&self.followers().await?, self.head().await?).await
    }

    /// One projection, or [`Error::NotFound`].
    pub async fn projection(&self, name: &str) -> Result<ProjectionView, Error> {
        self.view(&self.follower(Kind::Projection, name).await?, self.head().await?).await
    }

    /// Asks something of a projection, and returns where it then stands. A running replica carries it
    /// out; if that refuses a rebuild, the reason appears as `last_error`.
    pub async fn command(&self, name: &str, command: &Command) -> Result<ProjectionView, Error> {
        let follower = self.follower(Kind::Projection, name).await?;
        self.remote(name).command(command).await?;
        self.view(&follower, self.head().await?).await
    }

    /// The first events that a projection has skipped.
    pub async fn skipped(&self, name: &str, limit: usize) -> Result<Vec<Fault>, Error> {
        self.remote(name).skipped(limit).await
    }

    pub(crate) async fn views(
        &self,
        followers: &[Follower],
        head: u64,
    ) -> Result<Vec<ProjectionView>, Error> {
        let mut views = Vec::new();
        for follower in followers.iter().filter(|it| it.kind == Kind::Projection) {
            views.push(self.view(follower, head).await?);
        }
        Ok(views)
    }

    pub(crate) async fn head(&self) -> Result<u64, Error> {
        self.store.operate("head", json!({})).await
    }

    fn remote(&self, name: &str) -> Remote {
        Remote { store: Arc::new(self.store.clone()), name: name.to_owned() }
    }

    async fn view(&self, follower: &Follower, head: u64) -> Result<ProjectionView, Error> {
        let (outline, status) = self.remote(&follower.name).status(head).await?;
        Ok(ProjectionView {
            name: follower.name.clone(),
            mode: outline.mode,
            version: outline.version,
            event_types: outline.event_types,
            table: outline.table,
            running: follower.running,
            phase: status.phase,
            is_whole: status.is_whole,
            is_paused: status.is_paused,
            position: status.position,
            pending_events: status.pending_events,
            lag_seconds: status.lag.as_secs_f64(),
            fault: status.rebuild.as_ref().and_then(|it| it.fault.clone()).or(status.fault),
            needs_rebuild: status.needs_rebuild,
            rebuild: status.rebuild.map(|it| RebuildView {
                strategy: it.strategy,
                tenant: it.tenant,
                position: it.position,
                until: it.until,
                fault: it.fault,
            }),
            rebuilds_finished: outline.rebuilds_finished,
            last_rebuild_at: status.last_rebuild_at.map(Time),
            last_error: status.last_error,
        })
    }
}
