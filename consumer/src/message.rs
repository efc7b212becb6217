use sendoff_outbox::{Entry, Event};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Permanent, PermanentError};

/// What a handler receives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message<E> {
    /// The decoded payload.
    pub event: E,
    /// Its id, metadata, principal and times.
    pub entry: Entry,
}

impl<E> Message<E> {
    /// Which call of the handler this is, from 1, counted across replicas and restarts.
    pub fn attempt(&self) -> u32 {
        self.entry.attempt()
    }
}

impl<E: DeserializeOwned> Message<E> {
    pub(crate) fn decode(entry: Entry) -> Result<Self, PermanentError> {
        Ok(Self { event: entry.decode().permanent()?, entry })
    }
}

impl<E: Event + Serialize> Message<E> {
    /// A message for calling a handler directly.
    ///
    /// # Panics
    /// If the event could not be emitted.
    pub fn for_test(event: E) -> Self {
        Self { entry: Entry::builder(&event).build().expect("the event must be valid"), event }
    }
}
