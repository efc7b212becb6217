use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_outbox::{BoxError, Entry, Event};
use serde::de::DeserializeOwned;

use crate::{Message, Permanent};

type Handler = Box<dyn Fn(Entry) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

/// Finds the handler for an entry.
#[derive(Default)]
pub(crate) struct Router {
    by_type: HashMap<&'static str, BTreeMap<u32, Handler>>,
    by_topic: HashMap<String, Handler>,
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
                let call = handler(Message { event: entry.decode().permanent()?, entry });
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

    /// The typed handler of the entry's version or the next newer one. Only an entry whose type has
    /// no typed handler goes to its topic's: a newer version must not be swallowed there.
    pub(crate) fn find(&self, entry: &Entry) -> Result<&Handler, String> {
        let (event_type, version) = (entry.event_type(), entry.version());
        match self.by_type.get(event_type) {
            Some(versions) => versions.range(version..).next().map(|(_, handler)| handler),
            None => self.by_topic.get(entry.topic()),
        }
        .ok_or_else(|| format!("the group has no handler for version {version} of `{event_type}`"))
    }

    pub(crate) fn call(&self, entry: Entry) -> BoxFuture<'static, Result<(), BoxError>> {
        match self.find(&entry) {
            Ok(handler) => handler(entry),
            Err(problem) => std::future::ready(Err(problem.into())).boxed(),
        }
    }
}
