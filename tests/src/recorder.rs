use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use sendoff::{
    Entry,
    adapter::{PublishError, Publisher, pack},
};

use crate::Step;

type Rule = Box<dyn FnMut(&Entry) -> Result<(), PublishError> + Send>;

/// A publisher that answers by a rule, and keeps what it was given.
#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    delay: Duration,
    tried: Vec<Entry>,
    confirmed: Vec<Entry>,
}

impl Recorder {
    /// Answers by `rule` from now on.
    pub fn answer(
        &self,
        rule: impl FnMut(&Entry) -> Result<(), PublishError> + Send + 'static,
    ) -> &Self {
        self.0.lock().unwrap().rule = Some(Box::new(rule));
        self
    }

    /// Makes each call take this long, as a broker's round trip does.
    pub fn take(&self, delay: Duration) {
        self.0.lock().unwrap().delay = delay;
    }

    /// Every entry that it was given, as often as it was.
    pub fn tried(&self) -> Vec<Entry> {
        self.0.lock().unwrap().tried.clone()
    }

    /// The confirmed entries, in order, and out of their packs.
    pub fn confirmed(&self) -> Vec<Entry> {
        self.0.lock().unwrap().confirmed.clone()
    }

    /// Their payloads.
    pub fn steps(&self) -> Vec<Step> {
        self.confirmed().iter().map(|entry| entry.decode().unwrap()).collect()
    }

    /// Waits for this many different entries to be confirmed.
    pub async fn reach(&self, count: usize) {
        let reached = async || {
            let confirmed = &self.0.lock().unwrap().confirmed;
            confirmed.len() >= count
                && confirmed.iter().map(Entry::id).collect::<HashSet<_>>().len() >= count
        };
        crate::until(&format!("{count} entries are confirmed"), reached).await;
    }
}

fn unpacked(entry: &Entry) -> Vec<Entry> {
    if !pack::is_pack(entry) {
        return vec![entry.clone()];
    }
    pack::open(entry).unwrap().iter().map(|part| part.entry().unwrap()).collect()
}

#[async_trait]
impl Publisher for Recorder {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let delay = self.0.lock().unwrap().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64())).await;
        }
        let state = &mut *self.0.lock().unwrap();
        // A broker may take a batch in any order, so a relay must not count on one.
        let mut results: Vec<_> = (entries.iter().rev())
            .map(|entry| {
                state.tried.push(entry.clone());
                let result = state.rule.as_mut().map_or(Ok(()), |rule| rule(entry));
                result.inspect(|()| state.confirmed.extend(unpacked(entry)))
            })
            .collect();
        results.reverse();
        results
    }

    fn is_durable(&self) -> bool {
        true
    }
}
