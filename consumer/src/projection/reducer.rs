use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use sendoff_outbox::{
    BoxError, Entry, Event,
    entity::{Created, Deleted, Entity, Restored, Updated},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Driver, RowKey, Table,
    handlers::{Apply, Target},
};
use crate::{
    Message, Permanent, PermanentError,
    handlers::{by_version, unhandled},
};

/// With the tenant, it must fit an index entry.
const KEY_BYTES: usize = 1024;

/// One event, decoded, waiting for its row's state.
type Fold<S> = Box<dyn FnOnce(Option<S>) -> Result<Option<S>, BoxError> + Send>;
type Decoder<S> = Box<dyn Fn(&Entry) -> Result<(String, Fold<S>), BoxError> + Send + Sync>;

/// Folds events into one state `S` per tenant and key. sendoff loads and saves the rows in bulk.
///
/// Its table has the columns `tenant` (empty for none), `key` and `state` (JSON).
#[must_use]
pub struct Reducer<S> {
    table: String,
    decoders: HashMap<&'static str, BTreeMap<u32, Decoder<S>>>,
    events: Vec<(&'static str, u32)>,
}

impl<S: Serialize + DeserializeOwned + Send + 'static> Reducer<S> {
    /// A reducer that keeps the table of this name.
    pub fn new(table: impl Into<String>) -> Self {
        Self { table: table.into(), decoders: HashMap::new(), events: Vec::new() }
    }

    /// Folds an event into the row that `key` names. A new row starts from `S::default()`.
    pub fn on<E>(
        self,
        key: impl Fn(&E) -> String + Send + Sync + 'static,
        fold: impl Fn(S, Message<E>) -> S + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
        S: Default,
    {
        self.try_on(key, move |state, message| Ok(Some(fold(state.unwrap_or_default(), message))))
    }

    /// Like [`on`](Self::on), but `fold` may fail, and `None` means that there is no row.
    pub fn try_on<E>(
        mut self,
        key: impl Fn(&E) -> String + Send + Sync + 'static,
        fold: impl Fn(Option<S>, Message<E>) -> Result<Option<S>, BoxError> + Send + Sync + 'static,
    ) -> Self
    where
        E: Event + DeserializeOwned + Send + 'static,
    {
        let fold = std::sync::Arc::new(fold);
        let decoder = move |entry: &Entry| {
            let (message, fold) = (Message::<E>::decode(entry.clone())?, fold.clone());
            Ok((key(&message.event), Box::new(move |state| fold(state, message)) as Fold<S>))
        };
        self.decoders.entry(E::TYPE).or_default().insert(E::VERSION, Box::new(decoder));
        self.events.push((E::TYPE, E::VERSION));
        self
    }

    pub(super) fn table(&self) -> Table {
        Table { name: self.table.clone(), columns: None, tenant_column: Some("tenant".to_owned()) }
    }

    pub(super) fn events(&self) -> impl Iterator<Item = (&'static str, u32)> {
        self.events.iter().copied()
    }

    /// Each row's events, in order. Sorted keys make concurrent transactions lock in one order.
    fn by_row(&self, entries: &[Entry]) -> Result<BTreeMap<RowKey, Vec<Fold<S>>>, BoxError> {
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            let decoder = self
                .decoders
                .get(entry.event_type())
                .and_then(|versions| by_version(versions, entry));
            let (key, fold) = decoder.ok_or_else(|| unhandled(entry))?.1(entry)?;
            if key.len() > KEY_BYTES || key.contains('\0') {
                return Err(PermanentError::new(
                    "a reducer's key must be at most 1,024 bytes, without NUL",
                )
                .into());
            }
            let tenant = entry.principal().tenant_id().unwrap_or_default();
            rows.entry((tenant.to_owned(), key)).or_default().push(fold);
        }
        Ok(rows)
    }
}

impl<T: Entity + Send + 'static> Reducer<T> {
    /// Keeps the current state of each entity that is not deleted, by its id.
    pub fn current_state(table: impl Into<String>) -> Self {
        Self::new(table)
            .try_on(|event: &Created<T>| event.data.id(), |_, msg| Ok(Some(msg.event.data)))
            .try_on(
                |event: &Updated<T>| event.previous.id(),
                |_, msg| Ok(Some(msg.event.current().permanent()?)),
            )
            .try_on(|event: &Deleted<T>| event.previous.id(), |_, _| Ok(None))
            .try_on(
                |event: &Restored<T>| event.previous.id(),
                |_, msg| Ok(Some(msg.event.previous)),
            )
    }
}

#[async_trait]
impl<S: Serialize + DeserializeOwned + Send + 'static, D: Driver> Apply<D> for Reducer<S> {
    async fn apply(&self, entries: &[Entry], target: &mut Target<'_, D>) -> Result<(), BoxError> {
        let (keys, folds): (Vec<_>, Vec<_>) = self.by_row(entries)?.into_iter().unzip();
        let (store, lock) = (target.store, target.is_inline);
        let stored = store.load_rows(target.tx()?, &self.table, &keys, lock).await?;

        let mut rows = Vec::with_capacity(keys.len());
        for ((key, folds), stored) in keys.into_iter().zip(folds).zip(stored) {
            // serde's own text would quote the row.
            let misfit = |_| {
                PermanentError::new(
                    "a stored row does not fit the reducer's state; raise the version",
                )
            };
            let state =
                stored.map(|json| serde_json::from_str(&json)).transpose().map_err(misfit)?;
            let state = folds.into_iter().try_fold(state, |state, fold| fold(state))?;
            rows.push((
                key,
                state.map(|state| serde_json::to_string(&state)).transpose().permanent()?,
            ));
        }
        Ok(store.save_rows(target.tx()?, &self.table, &rows).await?)
    }
}
