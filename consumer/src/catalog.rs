use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use sendoff_outbox::{BoxError, Entry, Error, Event, entity::Entity};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Permanent, PermanentError};

type Upcaster = dyn Fn(&Entry) -> Result<Entry, BoxError> + Send + Sync;

/// The event types that an application has, and how their old versions become new ones.
#[derive(Clone, Default)]
#[must_use]
pub struct Catalog {
    event_types: BTreeSet<&'static str>,
    /// By type and old version, with the version that each makes.
    upcasters: BTreeMap<&'static str, BTreeMap<u32, (u32, Arc<Upcaster>)>>,
}

impl Catalog {
    /// An empty catalog.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an event.
    pub fn event<E: Event>(mut self) -> Self {
        self.event_types.insert(E::TYPE);
        self
    }

    /// Declares an entity's four events.
    pub fn entity<T: Entity>(mut self) -> Self {
        self.event_types.extend(T::EVENT_TYPES);
        self
    }

    /// Declares an event, and lifts its version `Old` to `New` for handlers that take a later one.
    /// Upcasters chain. `New` must have the higher version, or this does not compile.
    pub fn upcast<Old, New>(mut self, lift: impl Fn(Old) -> New + Send + Sync + 'static) -> Self
    where
        Old: Event + DeserializeOwned,
        New: Event + Serialize,
    {
        const {
            assert!(Old::VERSION < New::VERSION, "an upcaster must raise the version");
            assert!(
                Old::TYPE.eq_ignore_ascii_case(New::TYPE),
                "an upcaster must keep the event type"
            );
        }
        let upcaster = move |entry: &Entry| {
            Ok(entry.upcast(New::VERSION, serde_json::to_vec(&lift(entry.decode()?))?)?)
        };
        self.upcasters
            .entry(Old::TYPE)
            .or_default()
            .insert(Old::VERSION, (New::VERSION, Arc::new(upcaster)));
        self.event::<New>()
    }

    /// Upcasts as far as there are upcasters, but not past `version`.
    pub(crate) fn lift(&self, mut entry: Entry, version: u32) -> Result<Entry, PermanentError> {
        while entry.version() < version
            && let Some(steps) = self.upcasters.get(entry.event_type())
            && let Some((_, upcaster)) =
                steps.get(&entry.version()).filter(|(made, _)| *made <= version)
        {
            entry = upcaster(&entry).permanent()?;
        }
        Ok(entry)
    }

    pub(crate) fn require(&self, event_type: &str) -> Result<(), Error> {
        if self.event_types.contains(event_type) {
            return Ok(());
        }
        let distances = self
            .event_types
            .iter()
            .map(|known| (strsim::damerau_levenshtein(known, event_type), known));
        let remedy = match distances.min().filter(|(distance, _)| *distance <= 3) {
            Some((_, nearest)) => format!("did you mean `{nearest}`?"),
            None => "declare it in the `Catalog` that you give to `catalog`".to_owned(),
        };
        Err(Error::Config(format!("the event type `{event_type}` is not declared; {remedy}")))
    }
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Catalog").field(&self.event_types).finish()
    }
}
