//! Events for an entity's life, each with enough in it to rebuild a read model from events alone.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{EntryError, Event};

/// A struct whose changes are events. Implement it with [`entity!`](crate::entity!).
pub trait Entity: Serialize + DeserializeOwned {
    /// Such as `unit`. It is also the topic of all four events.
    const NAME: &'static str;
    /// The types of the created, updated, deleted and restored events.
    const EVENT_TYPES: [&'static str; 4];

    /// Its id, which is the key of its events.
    fn id(&self) -> String;
}

/// Implements [`Entity`], with the event types `<name>.created`, `.updated`, `.deleted` and `.restored`.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Unit { id: i64, floor: u8 }
///
/// sendoff_outbox::entity!(Unit, "unit", |unit| unit.id);
/// ```
#[macro_export]
macro_rules! entity {
    ($entity:ty, $name:literal, |$it:ident| $id:expr) => {
        impl $crate::entity::Entity for $entity {
            const NAME: &'static str = $name;
            const EVENT_TYPES: [&'static str; 4] = [
                concat!($name, ".created"),
                concat!($name, ".updated"),
                concat!($name, ".deleted"),
                concat!($name, ".restored"),
            ];

            fn id(&self) -> String {
                let $it = self;
                ToString::to_string(&$id)
            }
        }
    };
}

/// The entity came to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Created<T> {
    /// The new entity.
    pub data: T,
}

/// Some of the entity's fields changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Updated<T> {
    /// The new value of each field that changed.
    pub changes: Map<String, Value>,
    /// The whole entity before the change.
    pub previous: T,
}

/// The entity is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deleted<T> {
    /// The entity as it was.
    pub previous: T,
}

/// A deleted entity is back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restored<T> {
    /// The entity as it was, and is again.
    pub previous: T,
}

impl<T: Entity> Updated<T> {
    /// Compares two states of an entity. A field that is no longer written changes to `null`.
    pub fn new(previous: T, current: &T) -> Result<Self, EntryError> {
        let (before, mut changes) = (fields(&previous)?, fields(current)?);
        for name in before.keys() {
            changes.entry(name).or_insert(Value::Null);
        }
        changes.retain(|name, value| before.get(name) != Some(value));
        Ok(Self { changes, previous })
    }

    /// The entity after the change.
    pub fn current(&self) -> Result<T, EntryError> {
        let mut current = fields(&self.previous)?;
        current.extend(self.changes.clone());
        let read = |fields: &Map<String, Value>| T::deserialize(fields);
        // A `null` may stand for a field that was left out, and that has a default.
        let current = read(&current).or_else(|_| {
            current.retain(|_, value| !value.is_null());
            read(&current)
        });
        current.map_err(|error| EntryError::Decode {
            target: T::NAME,
            reason: crate::json::redact(&error),
        })
    }
}

fn fields(entity: &impl Serialize) -> Result<Map<String, Value>, EntryError> {
    match serde_json::to_value(entity).map_err(|error| EntryError::NotJson(error.to_string()))? {
        Value::Object(fields) => Ok(fields),
        _ => {
            Err(EntryError::Invalid { field: "entity", rule: "must be a struct with named fields" })
        }
    }
}

macro_rules! entity_event {
    ($event:ident, $index:literal, $field:ident) => {
        impl<T: Entity> Event for $event<T> {
            const TYPE: &'static str = T::EVENT_TYPES[$index];
            const TOPIC: &'static str = T::NAME;
            const AGGREGATE_TYPE: Option<&'static str> = Some(T::NAME);

            fn key(&self) -> Option<String> {
                Some(self.$field.id())
            }
        }
    };
}

entity_event!(Created, 0, data);
entity_event!(Updated, 1, previous);
entity_event!(Deleted, 2, previous);
entity_event!(Restored, 3, previous);
