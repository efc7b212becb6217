use std::{fmt, str::FromStr, time::Duration};

use sendoff_outbox::Position;

/// Where an entry stands with one relay. It is derived from positions, not stored per entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// Not reached yet, held for a later try, or of a waiting topic.
    Pending,
    /// In the range that a live lease is publishing.
    Claiming,
    /// The relay is done with it; its [`Outcome`] says how.
    Published,
    /// Its attempts are spent. It stays until a person retries or discards it.
    Dead,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 4] = [Self::Pending, Self::Claiming, Self::Published, Self::Dead];

    /// The states that can follow this one.
    pub fn transitions(self) -> &'static [Self] {
        match self {
            Self::Pending => &[Self::Claiming],
            Self::Claiming => &[Self::Published, Self::Dead, Self::Pending],
            Self::Published => &[],
            // By a person's retry or discard.
            Self::Dead => &[Self::Pending, Self::Published],
        }
    }

    /// Whether `next` can follow this state.
    pub fn can_transition_to(self, next: Self) -> bool {
        self.transitions().contains(&next)
    }

    /// Whether the relay, left alone, does nothing more with the entry.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Published | Self::Dead)
    }

    /// The name that the `outbox` view uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Claiming => "claiming",
            Self::Published => "published",
            Self::Dead => "dead",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The text is not the name of a [`State`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a state is one of pending, claiming, published and dead")]
pub struct StateError;

impl FromStr for State {
    type Err = StateError;

    fn from_str(name: &str) -> Result<Self, StateError> {
        Self::ALL.into_iter().find(|state| state.as_str() == name).ok_or(StateError)
    }
}

/// How the relay finished with an entry that the broker never confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was unroutable, and its topic is droppable.
    Dropped,
    /// Its topic is journal-only.
    JournalOnly,
}

/// One relay's entries by state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// See [`State::Pending`].
    pub pending: u64,
    /// See [`State::Claiming`].
    pub claiming: u64,
    /// See [`State::Published`]. Pruned entries are not counted.
    pub published: u64,
    /// See [`State::Dead`].
    pub dead: u64,
    /// The age of the pending entry that was written first.
    pub oldest_pending: Option<Duration>,
    /// The topics that the broker does not take.
    pub waiting_topics: Vec<WaitingTopic>,
}

/// A topic that the broker does not take, and that other topics pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitingTopic {
    /// Its name.
    pub topic: String,
    /// Its entries after this position are pending.
    pub position: Position,
    /// What the broker answered.
    pub reason: String,
}

/// An entry whose attempts are spent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadEntry {
    /// Its id, which `retry` and `discard` take.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// Its key, whose later entries wait behind it.
    pub key: Option<String>,
    /// How often it failed.
    pub attempts: u32,
    /// Its last error.
    pub error: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back() {
        for state in State::ALL {
            assert_eq!(state.to_string().parse(), Ok(state));
        }
        assert_eq!("Pending".parse::<State>(), Err(StateError));
    }

    #[test]
    fn nothing_is_published_unclaimed_or_leaves_published() {
        assert!(!State::Pending.can_transition_to(State::Published));
        assert!(State::Claiming.can_transition_to(State::Pending));
        assert!(State::ALL.iter().all(|&next| !State::Published.can_transition_to(next)));
    }
}
