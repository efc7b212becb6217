//! What users can say about their own exchanges and queues.

use std::sync::Arc;

use lapin::ExchangeKind;
use sendoff_outbox::Format;

/// The exchange and routing key of a topic.
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(crate) exchange: String,
    /// `None` for one that is not to be declared.
    pub(crate) kind: Option<ExchangeKind>,
    pub(crate) key: Option<String>,
    pub(crate) format: Option<Format>,
}

impl Route {
    /// To an exchange that exists already. While it does not, the topic waits.
    pub fn existing(exchange: impl Into<String>) -> Self {
        Self { exchange: exchange.into(), kind: None, key: None, format: None }
    }

    /// To a durable topic exchange, which is declared.
    pub fn topic(exchange: impl Into<String>) -> Self {
        Self { kind: Some(ExchangeKind::Topic), ..Self::existing(exchange) }
    }

    /// To a durable direct exchange, which is declared.
    pub fn direct(exchange: impl Into<String>) -> Self {
        Self { kind: Some(ExchangeKind::Direct), ..Self::existing(exchange) }
    }

    /// To a durable fanout exchange, which is declared, with an empty key.
    pub fn fanout(exchange: impl Into<String>) -> Self {
        Self { kind: Some(ExchangeKind::Fanout), ..Self::existing(exchange) }.key("")
    }

    /// The key to publish and to bind with. Default: the topic.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// The format of the topic's messages. Default: the broker's.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }
}

/// The queue from which a group takes a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Queue {
    pub(crate) name: String,
    pub(crate) kind: QueueKind,
    pub(crate) arguments: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueKind {
    Quorum,
    Classic,
    Existing,
}

impl Queue {
    /// One that exists already, with its bindings. It is neither declared nor bound.
    pub fn existing(name: impl Into<String>) -> Self {
        Self { name: name.into(), kind: QueueKind::Existing, arguments: Vec::new() }
    }

    /// A quorum queue, declared and bound as sendoff's own are.
    pub fn quorum(name: impl Into<String>) -> Self {
        Self { kind: QueueKind::Quorum, ..Self::existing(name) }
    }

    /// A durable queue that is bound, and declared with no arguments but yours.
    pub fn classic(name: impl Into<String>) -> Self {
        Self { kind: QueueKind::Classic, ..Self::existing(name) }
    }

    /// Declares it with an argument whose value is text, such as `x-dead-letter-exchange`.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.arguments.push((name.into(), value.into()));
        self
    }
}

pub(crate) type Routes = Arc<dyn Fn(&str) -> Option<Route> + Send + Sync>;
pub(crate) type Queues = Arc<dyn Fn(&str, &str) -> Option<Queue> + Send + Sync>;
