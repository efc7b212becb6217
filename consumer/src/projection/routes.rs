use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use sendoff_outbox::{BoxError, Entry};

use super::{
    Driver,
    handlers::{Apply, Target},
};
use crate::{
    Catalog,
    handlers::{by_version, unhandled},
};

/// Stands for the version of a handler that takes entries as they are.
pub(super) const ANY_VERSION: u32 = u32::MAX;

type Handlers<D> = HashMap<String, BTreeMap<u32, Arc<dyn Apply<D>>>>;

/// Finds a projection's handlers for an entry.
pub(super) struct Routes<D> {
    /// One for each of the projections that share the table.
    parts: Vec<Handlers<D>>,
    pub(super) catalog: Catalog,
    /// The first event that was given two handlers.
    pub(super) doubled: Option<String>,
}

/// One call of one handler.
pub(super) struct Run<'a, D> {
    pub(super) handler: &'a Arc<dyn Apply<D>>,
    pub(super) entries: Vec<Entry>,
    /// How many of the given entries are applied once this call is over.
    pub(super) completes: usize,
}

impl<D: Driver> Routes<D> {
    pub(super) fn new() -> Self {
        Self { parts: vec![HashMap::new()], catalog: Catalog::new(), doubled: None }
    }

    pub(super) fn add(&mut self, event_type: &str, version: u32, handler: Arc<dyn Apply<D>>) {
        if self.parts[0]
            .entry(event_type.to_owned())
            .or_default()
            .insert(version, handler)
            .is_some()
        {
            self.doubled.get_or_insert_with(|| event_type.to_owned());
        }
    }

    pub(super) fn join(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.doubled = self.doubled.take().or(other.doubled);
    }

    pub(super) fn event_types(&self) -> BTreeSet<String> {
        self.parts.iter().flat_map(HashMap::keys).cloned().collect()
    }

    /// The types that were named by a string, in which a typo can hide.
    pub(super) fn untyped(&self) -> impl Iterator<Item = &String> {
        self.parts
            .iter()
            .flatten()
            .filter(|(_, versions)| versions.contains_key(&ANY_VERSION))
            .map(|(name, _)| name)
    }

    pub(super) fn handles(&self, entry: &Entry) -> bool {
        self.parts.iter().any(|part| part.contains_key(entry.event_type()))
    }

    /// The calls that apply the entries in order, with their events upcast.
    pub(super) fn runs(&self, entries: &[Entry]) -> Result<Vec<Run<'_, D>>, BoxError> {
        let mut runs: Vec<Run<'_, D>> = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            for versions in self.parts.iter().filter_map(|part| part.get(entry.event_type())) {
                let (version, handler) =
                    by_version(versions, entry).ok_or_else(|| unhandled(entry))?;
                let entry = self.catalog.lift(entry.clone(), version)?;
                match runs.last_mut() {
                    Some(run) if handler.takes_batches() && Arc::ptr_eq(run.handler, handler) => {
                        run.entries.push(entry)
                    }
                    _ => runs.push(Run { handler, entries: vec![entry], completes: 0 }),
                }
            }
            runs.last_mut().into_iter().for_each(|run| run.completes = index + 1);
        }
        Ok(runs)
    }

    /// Applies the entries with no layer around the handlers.
    pub(super) async fn apply(
        &self,
        entries: &[Entry],
        target: &mut Target<'_, D>,
    ) -> Result<(), BoxError> {
        for run in self.runs(entries)? {
            run.handler.apply(&run.entries, target).await?;
        }
        Ok(())
    }
}
