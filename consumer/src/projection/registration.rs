//! Compares a definition with the stored one, at start-up.

use sendoff_outbox::{Error, Start, internal::check_setting_name};

use super::{
    Driver, Projection, ProjectionStates, Strategy,
    state::{Mode, Rebuild, State, Stored},
};

pub(super) fn validate<D: Driver>(
    projection: &Projection<D>,
    mode: Mode,
    has_catalog: bool,
) -> Result<(), Error> {
    let Projection { name, routes, table, .. } = projection;
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    let is_identifier =
        |name: &String| (1..=63).contains(&name.len()) && !name.contains(['.', '\0']);
    let event_types = routes.event_types();
    let mistake = if name.len() > 100 || !name.split('-').all(is_word) {
        Some("needs a kebab-case name of at most 100 bytes, such as `daily-sales`")
    } else if event_types.is_empty() {
        Some("has no handler; add one with `on`")
    } else if table
        .iter()
        .flat_map(|table| table.tenant_column.iter().chain([&table.name]))
        .any(|n| !is_identifier(n))
    {
        Some("needs a table's name of at most 63 bytes, without a schema")
    } else if mode == Mode::Inline && table.is_none() {
        Some("cannot run inline without a `table`")
    } else if projection.version > i32::MAX as u32 {
        Some("needs a version of at most 2147483647")
    } else {
        projection.mistake
    };
    mistake.map_or(Ok(()), |mistake| Err(projection.error(mistake)))?;
    if let Some(event_type) = &routes.doubled {
        return Err(projection.error(format!("has two handlers for `{event_type}`")));
    }
    event_types.iter().try_for_each(|event_type| check_setting_name("event type", event_type))?;
    event_types
        .iter()
        .filter(|_| has_catalog)
        .chain(routes.untyped())
        .try_for_each(|name| routes.catalog.require(name))
}

pub(super) async fn register<D: Driver>(
    projection: &Projection<D>,
    mode: Mode,
    has_rows: bool,
    store: &dyn ProjectionStates,
) -> Result<Stored, Error> {
    let head = store.cut_all().await?;
    let definition = State {
        mode,
        version: projection.version,
        event_types: projection.routes.event_types(),
        table: projection.table.as_ref().map(|table| table.name.clone()),
        keeps_history: projection.keeps_history,
        history_until: if mode == Mode::SideEffects { 0 } else { head },
        // They would be counted twice, and only a person can say that they may go.
        needs_rebuild: has_rows.then(|| "its table already had rows".to_owned()),
        ..State::default()
    };
    let position = if projection.start == Some(Start::Now) { head } else { 0 };
    let needs = projection.needs();
    store.create(&projection.name, &definition.to_json(), position, &needs).await?;
    let is_pruned = store.pruned_through(&needs).await? > 0;
    Stored::update(store, &projection.name, |state| {
        adopt(state, &definition, is_pruned).map_err(|problem| projection.error(problem))
    })
    .await
}

fn adopt(state: &mut State, definition: &State, is_pruned: bool) -> Result<(), String> {
    let State { mode, version, event_types, table, keeps_history, .. } = definition.clone();
    if (state.mode == Mode::SideEffects) != (mode == Mode::SideEffects) {
        return Err("has the name of a projection of another kind; choose another".to_owned());
    } else if version < state.version {
        return Err(format!(
            "is at version {version}, and version {} has been deployed; deploy that",
            state.version
        ));
    } else if version == state.version
        && (state.mode, &state.event_types, &state.table) != (mode, &event_types, &table)
    {
        return Err(
            "is known with other event types, another table or another way of running; raise its \
                    `version` if it has changed, and otherwise choose another name"
                .to_owned(),
        );
    }
    if version > state.version && mode != Mode::SideEffects {
        if is_pruned {
            return Err("cannot be rebuilt for its new version: some of its events are pruned; \
                        go back, or call `accept_pruned_history`"
                .to_owned());
        } else if (state.mode, mode) == (Mode::Inline, Mode::Async) {
            // Old replicas would go on applying each event inline too.
            return Err(
                "runs inline; stop all its replicas and retire it with `sendoff.forget` first"
                    .to_owned(),
            );
        }
        state.needs_rebuild = Some(format!("its definition has changed to version {version}"));
        // Only a person starts a rebuild that empties the live model, but one that has must go on.
        let strategy =
            (state.is_being_rebuilt_in_place() && mode == Mode::Async).then_some(Strategy::InPlace);
        state.rebuild = (strategy.is_some() || table.is_some())
            .then(|| Rebuild { strategy, ..Rebuild::default() });
    }
    if version > state.version {
        state.fault = None;
    }
    (state.mode, state.version, state.event_types, state.table) =
        (mode, version, event_types, table);
    state.keeps_history = keeps_history;
    Ok(())
}
