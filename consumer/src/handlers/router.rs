use std::collections::{BTreeMap, HashMap};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_outbox::{BoxError, Entry, Error, Event, internal::covers};

use super::{Handler, Setup};
use crate::{
    Catalog, RetryPolicy,
    layers::{RuleBook, Rules},
    marks::{Mark, Marked},
};

/// Which entries a handler takes.
pub(crate) struct Address {
    pub(crate) topic: String,
    /// The type and version, unless it takes the whole topic.
    event: Option<(&'static str, u32)>,
}

impl Address {
    pub(crate) fn event<E: Event>() -> Self {
        Self { topic: E::TOPIC.to_owned(), event: Some((E::TYPE, E::VERSION)) }
    }

    pub(crate) fn topic(topic: String) -> Self {
        Self { topic, event: None }
    }
}

/// A handler as it was given to the builder.
pub(crate) struct Plan {
    pub(crate) address: Address,
    pub(crate) policy: Option<RetryPolicy>,
    pub(crate) is_transactional: bool,
    pub(crate) make: Box<dyn FnOnce(&Setup) -> Handler + Send>,
}

struct Route {
    handler: Handler,
    rules: Rules,
    is_transactional: bool,
}

/// Finds the handler for an entry.
pub(crate) struct Router {
    by_type: HashMap<&'static str, BTreeMap<u32, Route>>,
    by_topic: Vec<(String, Route)>,
    catalog: Catalog,
    when_unhandled: Rules,
}

impl Router {
    /// `rules` is given a handler's own policy, if it has one.
    pub(crate) fn new(
        plans: Vec<Plan>,
        setup: &Setup,
        catalog: Catalog,
        rules: impl Fn(Option<RetryPolicy>) -> Rules,
    ) -> Result<Self, Error> {
        let when_unhandled = Rules { circuit: None, ..rules(None) };
        let mut router =
            Self { by_type: HashMap::new(), by_topic: Vec::new(), catalog, when_unhandled };
        for Plan { address: Address { topic, event }, policy, is_transactional, make } in plans {
            let route = Route { handler: make(setup), rules: rules(policy), is_transactional };
            let doubled = match event {
                Some((name, version)) => (router.by_type.entry(name).or_default())
                    .insert(version, route)
                    .map(|_| format!("version {version} of `{name}`")),
                None if router.by_topic.iter().any(|(earlier, _)| covers(earlier, &topic)) => {
                    Some(format!("the topic `{topic}`"))
                }
                None => {
                    router.by_topic.push((topic, route));
                    None
                }
            };
            if let Some(doubled) = doubled {
                let remedy = "call both from one handler, or give each a group of its own";
                return Err(Error::Config(format!("{doubled} has two handlers; {remedy}")));
            }
        }
        Ok(router)
    }

    /// The typed handler of the entry's version or the next newer one, with the version that it
    /// takes. Only an entry whose type has no typed handler goes to its topic's: a newer version
    /// must not be swallowed there.
    fn find(&self, entry: &Entry) -> Option<(u32, &Route)> {
        match self.by_type.get(entry.event_type()) {
            Some(versions) => by_version(versions, entry),
            None => (self.by_topic.iter())
                .find(|(pattern, _)| covers(pattern, entry.topic()))
                .map(|(_, route)| (entry.version(), route)),
        }
    }

    pub(crate) fn call(&self, entry: Entry) -> BoxFuture<'static, Result<(), BoxError>> {
        let call = || {
            let missing = || Marked(Mark::Unhandled, unhandled(&entry).into());
            let (version, route) = self.find(&entry).ok_or_else(missing)?;
            Ok::<_, BoxError>((route.handler)(self.catalog.lift(entry, version)?))
        };
        call().unwrap_or_else(|error| std::future::ready(Err(error)).boxed())
    }

    pub(crate) fn is_transactional(&self, entry: &Entry) -> bool {
        self.find(entry).is_some_and(|(_, route)| route.is_transactional)
    }

    /// Names a handler whose breaker is open, and why.
    pub(crate) fn open_breaker(&self) -> Option<String> {
        let typed = self.by_type.iter().flat_map(|(name, all)| all.values().map(|it| (*name, it)));
        let mut all = typed.chain(self.by_topic.iter().map(|(name, it)| (name.as_str(), it)));
        all.find_map(|(name, route)| {
            let problem = route.rules.circuit.as_ref()?.problem()?;
            Some(format!("the handler of `{name}` fails on every message: {problem}"))
        })
    }
}

impl RuleBook for Router {
    fn rules_for(&self, entry: &Entry) -> &Rules {
        self.find(entry).map_or(&self.when_unhandled, |(_, route)| &route.rules)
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
