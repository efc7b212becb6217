//! A rebuild is a second pass over the journal, with a checkpoint of its own. Each of its steps
//! commits with the state that says what comes next, so any replica can carry on.

use std::time::SystemTime;

use sendoff_outbox::{Batch, Error, Measurement, Position, Selection, internal::describe};

use tokio::time::{Instant, sleep};

use super::{
    Driver, Move, Phase, Session, Strategy, TableChange, Track,
    coordinator::{Parts, WATCH_INTERVAL},
    runner::{BATCH_TIME, Cursor, Runner, Turn},
    state::{Mode, Rebuild, State},
};
use crate::layers::guard;

/// The last step begins when no more than this many positions are left.
const LAST_STRETCH: Position = 1000;

pub(super) async fn plan<D: Driver>(
    parts: &Parts<D>,
    state: &State,
    request: &Rebuild,
) -> Result<Strategy, Error> {
    let Parts { projection, store, control, .. } = parts;
    let table = projection.table.as_ref();
    let strategy = request.strategy.unwrap_or(if table.is_some() {
        Strategy::Shadow
    } else {
        Strategy::InPlace
    });
    let has_tenants = table.is_some_and(|table| table.tenant_column.is_some());
    let obstacle = match (state.mode, strategy, &request.tenant) {
        (Mode::SideEffects, ..) => Some("has side effects, which are never replayed"),
        (Mode::Inline, Strategy::InPlace, _) => {
            Some("is inline, so it can only be rebuilt in a shadow")
        }
        (_, Strategy::Shadow, _) if table.is_none() => Some("needs a `table` for a shadow rebuild"),
        _ if table.is_none() && projection.on_reset.is_empty() => {
            Some("needs a `table` or `on_reset` to be rebuilt")
        }
        (.., Some(_)) if !has_tenants => {
            Some("needs a `tenant_column` to be rebuilt for one tenant")
        }
        // Only a shadow shows in time that a handler's rows and their entries differ in tenant.
        (_, Strategy::InPlace, Some(_)) if table.is_some_and(|table| table.columns.is_some()) => {
            Some("can be rebuilt for one tenant only in a shadow")
        }
        (.., Some(_)) if state.needs_rebuild.is_some() => Some("needs a rebuild for all tenants"),
        (.., Some(tenant)) if tenant.is_empty() || tenant.contains('\0') => {
            Some("has no such tenant")
        }
        _ => None,
    };
    obstacle.map_or(Ok(()), |obstacle| Err(projection.error(obstacle)))?;
    // Once the request is stored, nothing more is pruned, and the runner checks this again.
    let pruned = store.pruned_through(&control.needs).await?;
    if pruned > 0 {
        return Err(projection
            .error(format!("cannot be rebuilt: its events are pruned up to position {pruned}")));
    }
    if let (Strategy::Shadow, Some(table)) = (strategy, table) {
        // Rolled back: it is only to hear of any obstacle.
        let mut session = parts.pool.begin().await?;
        store.change_table(session.tx(), &control.name, table, TableChange::CreateShadow).await?;
    }
    Ok(strategy)
}

impl<D: Driver> Runner<'_, D> {
    pub(super) async fn rebuild(
        &mut self,
        cursor: &mut Cursor,
        live: &Cursor,
    ) -> Result<Turn, Error> {
        let Some(rebuild) = self.stored.state.rebuild.clone() else { return Ok(Turn::Idle) };
        let result = match rebuild.phase {
            _ if rebuild.cancelled => Err(self.parts.control.error("had its rebuild cancelled")),
            Phase::Stopped => self.settle(&rebuild).await,
            Phase::Reset => self.reset(&rebuild, cursor).await,
            _ => self.replay(&rebuild, cursor, live).await,
        };
        match result {
            Err(Error::Projection { problem, .. }) => {
                self.give_up(&rebuild, problem, live.position).await
            }
            result => result,
        }
    }

    async fn settle(&mut self, request: &Rebuild) -> Result<Turn, Error> {
        let strategy = Some(plan(self.parts, &self.stored.state, request).await?);
        let (until, began_at) = (self.parts.store.cut_all().await?, Some(SystemTime::now()));
        self.amend(|rebuild| {
            *rebuild = Rebuild { phase: Phase::Reset, strategy, until, began_at, ..rebuild.clone() }
        })
        .await
    }

    async fn reset(&mut self, rebuild: &Rebuild, cursor: &mut Cursor) -> Result<Turn, Error> {
        let Parts { projection, settings, .. } = self.parts;
        if rebuild.strategy == Some(Strategy::InPlace) {
            // Every replica learns that the model is not whole before it is emptied.
            sleep(2 * WATCH_INTERVAL).await;
        }
        let mut session = self.begin(Track::Live).await?;
        if rebuild.strategy == Some(Strategy::Shadow) {
            self.change_table(&mut session, TableChange::CreateShadow).await?;
        } else if rebuild.tenant.is_some() || projection.on_reset.is_empty() {
            self.change_table(&mut session, TableChange::Clear(rebuild.tenant.as_deref())).await?;
        } else {
            for hook in &projection.on_reset {
                let reset =
                    guard(settings.handler_timeout, async { hook.reset(session.tx()).await }).await;
                reset.map_err(|error| {
                    projection.error(format!("failed in `on_reset`: {}", describe(&*error)))
                })?;
            }
        }
        let state = State {
            rebuild: Some(Rebuild { phase: Phase::Replay, ..rebuild.clone() }),
            ..self.stored.state.clone()
        };
        self.conclude(
            session,
            &[Move { track: Track::Rebuild, from: cursor.position, to: 0 }],
            &state,
        )
        .await?;
        *cursor = Cursor::new(Track::Rebuild, 0);
        Ok(Turn::Worked)
    }

    async fn replay(
        &mut self,
        rebuild: &Rebuild,
        cursor: &mut Cursor,
        live: &Cursor,
    ) -> Result<Turn, Error> {
        if !cursor.is_drained() {
            return self.step(cursor).await;
        }
        // The other tenants' rows are as of the live checkpoint, so this one's must be too.
        let is_inline = self.stored.state.mode == Mode::Inline;
        let joins_live = rebuild.tenant.is_some() && !is_inline;
        let end =
            if joins_live { live.position } else { self.parts.control.store.cut().await?.position };
        if rebuild.phase == Phase::Replay && cursor.position >= rebuild.until.min(end) {
            return self.amend(|rebuild| rebuild.phase = Phase::Catchup).await;
        }
        let is_near =
            rebuild.phase == Phase::Catchup && end.saturating_sub(cursor.position) <= LAST_STRETCH;
        if is_near && let Some(turn) = self.finish(rebuild, cursor, live, end).await? {
            return Ok(turn);
        }
        cursor.ahead = self.read(rebuild, cursor.position, end).await?;
        Ok(Turn::Worked)
    }

    /// Applies the last stretch and goes live, in one transaction. Returns `None` if an event of the
    /// stretch failed, or it took too long; ordinary steps then deal with it.
    async fn finish(
        &mut self,
        rebuild: &Rebuild,
        cursor: &Cursor,
        live: &Cursor,
        mut end: Position,
    ) -> Result<Option<Turn>, Error> {
        let Parts { store, applier, projection, .. } = self.parts;
        let mut session = self.begin(Track::Rebuild).await?;
        if self.stored.state.mode == Mode::Inline {
            // Otherwise a writer's change to the live rows would be lost in the swap, or made twice.
            store.lock_out_writers(session.tx()).await?;
            end = store.cut_all().await?;
        }
        let (mut position, mut events) = (cursor.position, 0);
        let deadline = Instant::now() + BATCH_TIME;
        while position < end {
            let batch = self.read(rebuild, position, end).await?;
            let applied =
                applier.apply(&projection.routes, Some(session), &batch.records, deadline).await;
            let is_all = |(_, count): &(_, usize)| *count == batch.records.len();
            let Some((Some(returned), _)) = applied.ok().filter(is_all) else { return Ok(None) };
            (session, position, events) = (returned, batch.through, events + batch.records.len());
        }
        let stretch = Move { track: Track::Rebuild, from: cursor.position, to: position };
        match self.go_live(session, rebuild, stretch, live).await {
            Err(Error::Backend { .. }) if position > cursor.position => Ok(None),
            result => result.map(|()| {
                self.count_replayed(events);
                Some(Turn::StartOver)
            }),
        }
    }

    async fn go_live(
        &mut self,
        mut session: Box<dyn Session<D>>,
        rebuild: &Rebuild,
        stretch: Move,
        live: &Cursor,
    ) -> Result<(), Error> {
        if rebuild.strategy == Some(Strategy::Shadow) {
            self.change_table(&mut session, TableChange::Swap(rebuild.tenant.as_deref())).await?;
        }
        let mut state = State {
            rebuild: None,
            last_error: None,
            last_rebuild_at: Some(SystemTime::now()),
            ..self.stored.state.clone()
        };
        state.rebuilds_finished += 1;
        if rebuild.tenant.is_none() {
            (state.needs_rebuild, state.fault) = (None, None);
        }
        let to = if rebuild.tenant.is_none() { stretch.to } else { live.position };
        self.conclude(
            session,
            &[stretch, Move { track: Track::Live, from: live.position, to }],
            &state,
        )
        .await?;
        self.report(rebuild, true);
        Ok(())
    }

    /// The live rows are still as they were, unless a rebuild in place had emptied them.
    async fn give_up(
        &mut self,
        rebuild: &Rebuild,
        problem: String,
        position: Position,
    ) -> Result<Turn, Error> {
        tracing::error!(projection = self.parts.control.name, problem, "giving the rebuild up");
        let mut session = self.begin(Track::Live).await?;
        self.change_table(&mut session, TableChange::DropShadow).await?;
        let mut state =
            State { rebuild: None, last_error: Some(problem), ..self.stored.state.clone() };
        if rebuild.strategy == Some(Strategy::InPlace)
            && !matches!(rebuild.phase, Phase::Stopped | Phase::Reset)
        {
            state.needs_rebuild = Some("a rebuild in place was given up".to_owned());
        }
        // The checkpoint stays where it is; moving it is what checks the lease.
        self.conclude(
            session,
            &[Move { track: Track::Live, from: position, to: position }],
            &state,
        )
        .await?;
        self.report(rebuild, false);
        Ok(Turn::StartOver)
    }

    async fn read(
        &self,
        rebuild: &Rebuild,
        after: Position,
        until: Position,
    ) -> Result<Batch, Error> {
        let Parts { store, control, settings, .. } = self.parts;
        let selection = Selection {
            tenant: rebuild.tenant.clone(),
            not_inlined_by: None,
            ..control.selection.clone()
        };
        store.replay(after, until, &selection, settings.read_limit()).await
    }

    async fn change_table(
        &self,
        session: &mut Box<dyn Session<D>>,
        change: TableChange<'_>,
    ) -> Result<(), Error> {
        let Parts { store, projection, .. } = self.parts;
        let Some(table) = &projection.table else { return Ok(()) };
        store.change_table(session.tx(), &projection.name, table, change).await
    }

    async fn amend(&mut self, mut change: impl FnMut(&mut Rebuild) + Send) -> Result<Turn, Error> {
        self.update(|state| state.rebuild.iter_mut().for_each(&mut change))
            .await
            .map(|()| Turn::Worked)
    }

    /// The checkpoints come last, because their lock keeps the lease from being renewed.
    async fn conclude(
        &mut self,
        mut session: Box<dyn Session<D>>,
        steps: &[Move],
        state: &State,
    ) -> Result<(), Error> {
        let Parts { store, control, .. } = self.parts;
        store
            .replace_in(session.tx(), &control.name, self.stored.revision, &state.to_json())
            .await?;
        for &step in steps {
            store.checkpoint(session.tx(), &control.name, &self.lease, step).await?;
        }
        session.commit().await?;
        self.stored = control.load().await?;
        Ok(())
    }

    fn report(&self, rebuild: &Rebuild, success: bool) {
        let control = &self.parts.control;
        let duration = rebuild.began_at.and_then(|began| began.elapsed().ok()).unwrap_or_default();
        control.metrics.record(Measurement::ProjectionRebuilt {
            projection: &control.name,
            success,
            duration,
        });
    }
}
