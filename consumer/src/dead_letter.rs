use std::time::SystemTime;

use jiff::Timestamp;
use sendoff_outbox::{Entry, EntryError, RawMessage, internal::printable};

use crate::Cause;

/// The headers with which a broker's adapter annotates its copies of a message.
pub mod headers {
    /// The topic, since a copy travels under another name.
    pub const TOPIC: &str = "sendoff-topic";
    /// The attempts that are spent.
    pub const ATTEMPTS: &str = "sendoff-attempts";
    /// The milliseconds that are still to be waited.
    pub const WAIT: &str = "sendoff-wait";
    /// On a dead letter that blocks its key: `true`, and on its way back `redrive` or `discard`.
    pub const BLOCKS: &str = "sendoff-blocks";
    pub(super) const GROUP: &str = "sendoff-group";
    pub(super) const REASON: &str = "sendoff-reason";
    pub(super) const ERROR: &str = "sendoff-error";
    pub(super) const FAILED_AT: &str = "sendoff-failed-at";
    /// All of them. A new copy keeps none.
    pub const ALL: [&str; 8] = [TOPIC, ATTEMPTS, WAIT, BLOCKS, GROUP, REASON, ERROR, FAILED_AT];
}

/// A message that a group gave up on.
#[derive(Clone, Debug)]
pub struct DeadLetter {
    /// The message, with its original bytes.
    pub message: RawMessage,
    /// The group that gave up.
    pub group: String,
    /// The name of a [`Reason`](crate::Reason), or the broker's own if it was the one to give up.
    pub reason: String,
    /// The last error.
    pub error: String,
    /// How often a handler was started on it.
    pub attempts: u32,
    /// When the group gave up.
    pub failed_at: Option<SystemTime>,
}

/// What to do with a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Leave it.
    Keep,
    /// Send it back to its group alone, with fresh attempts.
    Redrive,
    /// Delete it. If it blocks its key, the key goes on.
    Discard,
    /// Leave it and all later ones.
    Stop,
}

impl DeadLetter {
    /// The entry, unless the message is in none of sendoff's formats.
    pub fn entry(&self) -> Result<Entry, EntryError> {
        self.message.entry()
    }

    /// The headers that make a message a dead letter.
    #[doc(hidden)]
    pub fn annotations(group: &str, cause: &Cause, blocks: bool) -> Vec<(&'static str, String)> {
        let always = [
            (headers::GROUP, group.to_owned()),
            (headers::REASON, cause.reason.to_string()),
            (headers::ERROR, cause.error.clone()),
            (headers::ATTEMPTS, cause.attempts.to_string()),
            (headers::FAILED_AT, Timestamp::now().to_string()),
        ];
        always.into_iter().chain(blocks.then(|| (headers::BLOCKS, "true".to_owned()))).collect()
    }

    /// Reads those headers.
    #[doc(hidden)]
    pub fn annotated(group: &str, message: RawMessage) -> Self {
        let header = |name| message.headers.get(name).map(|value| printable(value));
        Self {
            group: group.to_owned(),
            reason: header(headers::REASON).unwrap_or_default(),
            error: header(headers::ERROR).unwrap_or_default(),
            attempts: Annotations::of(&message).attempts,
            failed_at: header(headers::FAILED_AT)
                .and_then(|time| time.parse::<Timestamp>().ok()?.try_into().ok()),
            message,
        }
    }

    /// The headers of the copy that a decision sends back to the group, if it sends one.
    #[doc(hidden)]
    pub fn way_back(&self, decision: Decision) -> Option<Vec<(&'static str, String)>> {
        match (decision, self.message.headers.contains_key(headers::BLOCKS)) {
            (Decision::Redrive, false) => Some(Vec::new()),
            (Decision::Redrive, true) => Some(vec![(headers::BLOCKS, "redrive".to_owned())]),
            (Decision::Discard, true) => Some(vec![(headers::BLOCKS, "discard".to_owned())]),
            _ => None,
        }
    }
}

/// What the headers of a copy say about its delivery.
#[derive(Clone, Copy, Debug)]
pub struct Annotations {
    /// For [`Delivery::attempts`](crate::Delivery::attempts).
    pub attempts: u32,
    /// The milliseconds until it is due.
    pub wait: u64,
    /// For [`Delivery::decision`](crate::Delivery::decision).
    pub decision: Option<Decision>,
}

impl Annotations {
    /// Reads them. A header that is missing or malformed says nothing.
    pub fn of(message: &RawMessage) -> Self {
        let header = |name| message.headers.get(name).map(String::as_str);
        let wait: u64 = header(headers::WAIT).and_then(|text| text.parse().ok()).unwrap_or(0);
        Self {
            attempts: header(headers::ATTEMPTS).and_then(|text| text.parse().ok()).unwrap_or(0),
            wait: wait.min(crate::policy::LONGEST_DELAY.as_secs() * 1000),
            decision: match header(headers::BLOCKS) {
                Some("redrive") => Some(Decision::Redrive),
                Some("discard") => Some(Decision::Discard),
                _ => None,
            },
        }
    }
}
