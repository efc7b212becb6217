use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_outbox::{BoxError, Entry, Event};
use serde::de::DeserializeOwned;

use crate::{Catalog, Message};

type Handler = Box<dyn Fn(Entry) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

/// Finds the handler for an entry.
#[derive(Default)]
pub(crate) struct Router {
    by_type: HashMap<&'static str, BTreeMap<u32, Handler>>,
    by_topic: HashMap<String, Handler>,
    pub(crate) catalog: Catalog,
    pub(crate) topics: BTreeSet<String>,
    /// The first type or topic that was given two handlers.
    pub(crate) doubled: Option<String>,
}

impl Router {
    pub(crate) fn add_event<E, F>(
        &mut self,
        handler: impl Fn(Message<E>) -> F + Send + Sync + 'static,
    ) where
        E: Event + DeserializeOwned,
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let decoding = move |entry: Entry| {
            let handler = handler.clone();
            async move {
                let call = handler(Message::decode(entry)?);
                call.await
            }
            .boxed()
        };
        self.topics.insert(E::TOPIC.to_owned());
        if self.by_type.entry(E::TYPE).or_default().insert(E::VERSION, Box::new(decoding)).is_some()
        {
            self.doubled.get_or_insert(format!("version {} of `{}`", E::VERSION, E::TYPE));
        }
    }

    pub(crate) fn add_topic<F>(
        &mut self,
        topic: String,
        handler: impl Fn(Entry) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.topics.insert(topic.clone());
        if self
            .by_topic
            .insert(topic.clone(), Box::new(move |entry| handler(entry).boxed()))
            .is_some()
        {
            self.doubled.get_or_insert(format!("the topic `{topic}`"));
        }
    }

    /// The typed handler of the entry's version or the next newer one, with the version that it
    /// takes. Only an entry whose type has no typed handler goes to its topic's: a newer version
    /// must not be swallowed there.
    pub(crate) fn find(&self, entry: &Entry) -> Result<(u32, &Handler), String> {
        match self.by_type.get(entry.event_type()) {
            Some(versions) => by_version(versions, entry),
            None => self.by_topic.get(entry.topic()).map(|handler| (entry.version(), handler)),
        }
        .ok_or_else(|| unhandled(entry))
    }

    pub(crate) fn call(&self, entry: Entry) -> BoxFuture<'static, Result<(), BoxError>> {
        let call = || {
            let (version, handler) = self.find(&entry)?;
            Ok::<_, BoxError>(handler(self.catalog.lift(entry, version)?))
        };
        call().unwrap_or_else(|error| std::future::ready(Err(error)).boxed())
    }
}

pub(crate) fn by_version<'a, T>(
    versions: &'a BTreeMap<u32, T>,
    entry: &Entry,
) -> Option<(u32, &'a T)> {
    versions.range(entry.version()..).next().map(|(version, handler)| (*version, handler))
}

pub(crate) fn unhandled(entry: &Entry) -> String {
    format!("there is no handler for version {} of `{}`", entry.version(), entry.event_type())
}
