//! What has happened in one schedule, and the rules that it must keep.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard},
};

use sendoff::{DeadLetter, Entry};
use tokio::time::Instant;

pub(crate) const GROUPS: [&str; 2] = ["loose", "ordered"];

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub(crate) faults: u64,
    /// Of every step and its time.
    digest: u64,
}

#[derive(Clone)]
pub(crate) struct Ledger(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    began: Option<Instant>,
    is_traced: bool,
    steps: DefaultHasher,
    fault_rate: f64,
    faults: u64,
    breach: Option<String>,
    committed: Vec<Entry>,
    published: BTreeSet<String>,
    /// The others are by claim's key: the group, `#` and the id.
    claims: BTreeSet<(String, String)>,
    /// With the number of first successes before it.
    handled: BTreeMap<String, usize>,
    remembered: BTreeSet<String>,
    /// Packs, each with the key of a part that the broker now has alone.
    aside: BTreeSet<(String, String)>,
    /// How often each thing has happened to a key.
    counts: BTreeMap<(&'static str, String), u32>,
}

impl Ledger {
    pub(crate) fn new(is_traced: bool) -> Self {
        Self(Arc::new(State { began: Some(Instant::now()), is_traced, ..State::default() }.into()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(crate) fn set_fault_rate(&self, rate: f64) {
        self.state().fault_rate = rate;
    }

    pub(crate) fn strikes(&self) -> bool {
        let mut state = self.state();
        let strikes = fastrand::f64() < state.fault_rate;
        state.faults += u64::from(strikes);
        strikes
    }

    pub(crate) fn trace(&self, step: fmt::Arguments<'_>) {
        let mut state = self.state();
        let step = (state.began.map(|began| began.elapsed()).unwrap_or_default(), step.to_string());
        step.hash(&mut state.steps);
        if state.is_traced {
            println!("{:>9.3} {}", step.0.as_secs_f64(), step.1);
        }
    }

    fn require(&self, holds: impl FnOnce(&mut State) -> bool, subject: &str, breach: &str) {
        if !holds(&mut self.state()) {
            self.trace(format_args!("BREACH: {subject} {breach}"));
            self.state().breach.get_or_insert(format!("{subject} {breach}"));
        }
    }

    pub(crate) fn committed(&self, entries: Vec<Entry>) {
        self.state().committed.extend(entries);
    }

    pub(crate) fn published(&self, entry: &Entry) {
        let id = entry.id();
        self.trace(format_args!("the broker has {id}"));
        self.require(|it| it.committed.contains(entry), id, "was published, and never committed");
        let is_in_turn = |it: &mut State| {
            let mut earlier = it.committed.iter().take_while(|other| other.id() != id);
            earlier.all(|other| !share_key(other, entry) || it.published.contains(other.id()))
        };
        self.require(is_in_turn, id, "reached the broker before an earlier one of its key");
        self.state().published.insert(id.to_owned());
    }

    pub(crate) fn count(&self, what: &'static str, key: &str) {
        *self.state().counts.entry((what, key.to_owned())).or_default() += 1;
    }

    pub(crate) fn claimed(&self, process: &str, key: &str) {
        self.state().claims.insert((process.to_owned(), key.to_owned()));
    }

    pub(crate) fn handled(&self, process: &str, key: &str) {
        self.trace(format_args!("{process} has handled {key}"));
        let claim = (process.to_owned(), key.to_owned());
        self.require(|it| it.claims.remove(&claim), key, "was handled without a claim of its own");
        let handled = &mut self.state().handled;
        let turn = handled.len();
        handled.entry(key.to_owned()).or_insert(turn);
    }

    pub(crate) fn remembered(&self, key: &str) {
        self.require(|it| it.handled.contains_key(key), key, "is done, and no handler succeeded");
        self.state().remembered.insert(key.to_owned());
    }

    pub(crate) fn set_aside(&self, pack: &str, key: String) {
        self.state().aside.insert((pack.to_owned(), key));
    }

    pub(crate) fn acknowledging(&self, message: &str, key: &str) {
        let part = (message.to_owned(), key.to_owned());
        let is_done = |it: &mut State| it.remembered.contains(key) || it.aside.contains(&part);
        self.require(is_done, key, "is acknowledged before it is done");
    }

    /// An entry that a group has neither handled nor kept as a dead letter.
    pub(crate) fn outstanding(&self, letters: &[DeadLetter]) -> Option<String> {
        let (state, dead) = (self.state(), keys_of(letters));
        let mut keys = state.committed.iter().flat_map(|it| GROUPS.map(|group| key(group, it)));
        keys.find(|key| !state.remembered.contains(key) && !dead.contains(key))
    }

    pub(crate) fn close(&self, letters: &[DeadLetter]) -> Result<Summary, String> {
        if let Some(key) = self.outstanding(letters) {
            self.require(|_| false, &key, "is lost");
        }
        for (letter, entry) in letters.iter().filter_map(|it| Some((it, it.entry().ok()?))) {
            let key = key(&letter.group, &entry);
            let is_due = |state: &mut State| {
                let count = |what| state.counts.get(&(what, key.clone())).copied().unwrap_or(0);
                match &*letter.reason {
                    "crashed" => count("lease") > 5,
                    "retry_exhausted" => count("call") >= 7,
                    _ => entry.payload() != b"{}",
                }
            };
            self.require(is_due, &key, "is a dead letter too soon");
        }
        let (state, dead) = (self.state(), keys_of(letters));
        let turn = |entry| {
            let key = key("ordered", entry);
            state.handled.get(&key).filter(|_| !dead.contains(&key))
        };
        let mut latest = BTreeMap::new();
        let late = state.committed.iter().find(|entry| {
            entry
                .key()
                .zip(turn(entry))
                .is_some_and(|(key, turn)| latest.insert(key, turn) > Some(turn))
        });
        let late = late.map(|entry| format!("{} was handled out of order", entry.id()));
        let summary = Summary { faults: state.faults, digest: state.steps.finish() };
        state.breach.clone().or(late).map_or(Ok(summary), Err)
    }
}

pub(crate) fn key(group: &str, entry: &Entry) -> String {
    format!("{group}#{}", entry.id())
}

fn keys_of(letters: &[DeadLetter]) -> BTreeSet<String> {
    letters.iter().filter_map(|it| Some(key(&it.group, &it.entry().ok()?))).collect()
}

fn share_key(a: &Entry, b: &Entry) -> bool {
    a.key().is_some() && a.key() == b.key()
}
