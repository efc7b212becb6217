use std::time::{Duration, SystemTime};

use sendoff_outbox::{
    Check, Condition::Degraded, Error, Health, Position, ReadLimit, Selection, internal::lock,
};

use super::{Fault, Phase, ProjectionStates, Strategy, coordinator::Control, state::Stored};

/// Far enough to find the next event of all but the rarest types.
const LOOK_AHEAD: [usize; 2] = [10, 1000];

/// Where a projection stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProjectionStatus {
    /// Its phase.
    pub phase: Phase,
    /// Whether readers see a whole model. They do during a shadow rebuild too.
    pub is_whole: bool,
    /// Whether a person has paused it.
    pub is_paused: bool,
    /// Its checkpoint.
    pub position: Position,
    /// How many entries, of any type, lie past the checkpoint.
    pub pending_events: u64,
    /// The age of the next event to apply; zero if there is none.
    pub lag: Duration,
    /// The event that it cannot get past.
    pub fault: Option<Fault>,
    /// Why its model cannot be trusted until a rebuild.
    pub needs_rebuild: Option<String>,
    /// The rebuild that is requested or running.
    pub rebuild: Option<RebuildStatus>,
    /// When the last rebuild finished.
    pub last_rebuild_at: Option<SystemTime>,
    /// Why the last rebuild was given up, if it was.
    pub last_error: Option<String>,
}

/// Where a rebuild stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RebuildStatus {
    /// Where it writes, once that is settled.
    pub strategy: Option<Strategy>,
    /// The one tenant that it is for.
    pub tenant: Option<String>,
    /// How far it has got.
    pub position: Position,
    /// The journal's head when it began.
    pub until: Position,
    /// The event that it cannot get past.
    pub fault: Option<Fault>,
}

impl ProjectionStatus {
    pub(super) async fn read(
        store: &dyn ProjectionStates,
        stored: Stored,
        selection: &Selection,
        head: Position,
    ) -> Result<Self, Error> {
        let (phase, is_whole) = (stored.phase(), stored.is_whole());
        let Stored { state, position, rebuild_position, .. } = stored;
        let mut lag = Duration::ZERO;
        for entries in LOOK_AHEAD.into_iter().filter(|_| position < head) {
            let batch = store
                .replay(position, head, selection, ReadLimit { entries, bytes: 1 << 20 })
                .await?;
            if let Some(entry) = batch.records.iter().find_map(|record| record.entry.as_ref().ok())
            {
                lag = entry.created_at().elapsed().unwrap_or_default();
                break;
            }
        }
        Ok(Self {
            phase,
            is_whole,
            is_paused: state.paused,
            position,
            pending_events: head.saturating_sub(position),
            lag,
            fault: state.fault,
            needs_rebuild: state.needs_rebuild,
            rebuild: state.rebuild.map(|rebuild| RebuildStatus {
                position: if matches!(phase, Phase::Replay | Phase::Catchup) {
                    rebuild_position
                } else {
                    0
                },
                strategy: rebuild.strategy,
                tenant: rebuild.tenant,
                until: rebuild.until,
                fault: rebuild.fault,
            }),
            last_rebuild_at: state.last_rebuild_at,
            last_error: state.last_error,
        })
    }
}

impl Control {
    pub(super) async fn status(&self) -> Result<ProjectionStatus, Error> {
        let (stored, head) = (self.load().await?, self.store.cut_all().await?);
        ProjectionStatus::read(&*self.store, stored, &self.selection, head).await
    }

    pub(super) fn health(&self) -> Health {
        let (mut stored, lag) = (self.seen(), *lock(&self.lag));
        let model = match (stored.phase(), &stored.state.needs_rebuild) {
            _ if stored.state.version > self.version => {
                Some("a newer version has been deployed".to_owned())
            }
            _ if stored.state.paused => Some("paused".to_owned()),
            (Phase::Live, _) => None,
            (Phase::Stopped, Some(reason)) => Some(format!("needs a rebuild: {reason}")),
            (phase, _) => Some(format!("in the phase {phase}")),
        };
        let stuck = stored.state.current_fault().as_ref().map(|fault| format!("stuck on {fault}"));
        let behind = (lag > self.lag_limit).then(|| format!("{} s behind", lag.as_secs()));
        let checks = [
            self.running.check("projection_running"),
            self.watching.check("projection_store_ready", Some(5)),
            self.follower.polls().check("projection_journal_ready", Some(5)),
            self.work.check("projection_progress", None),
            Check::new("projection_model", Degraded, model),
            Check::new("projection_stuck", Degraded, stuck),
            Check::new("projection_lag", Degraded, behind),
        ];
        checks.into_iter().collect()
    }
}
