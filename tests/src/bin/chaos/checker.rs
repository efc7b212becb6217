//! Compares a history with the guarantees. It knows nothing of sendoff.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

/// A row that committed in the transaction that emitted an entry.
pub(crate) struct Written {
    pub(crate) key: String,
    /// Counts the key's entries, under its row lock.
    pub(crate) n: i64,
    pub(crate) kind: String,
}

pub(crate) struct History {
    /// By id.
    pub(crate) written: HashMap<String, Written>,
    /// For each sink, the ids of its effects, in order.
    pub(crate) seen: HashMap<String, Vec<String>>,
    /// For each sink, the ids that it has given up on and keeps.
    pub(crate) kept: HashMap<String, HashSet<String>>,
    /// Scheduled entries that had an effect before their time.
    pub(crate) early: Vec<String>,
    /// What the run gave up waiting for.
    pub(crate) stalls: Vec<&'static str>,
}

struct Sink {
    name: &'static str,
    /// The kinds that must have an effect.
    takes: &'static [&'static str],
    /// The kind that must be kept instead.
    keeps: Option<&'static str>,
    is_ordered: bool,
    is_once: bool,
}

const SINKS: [Sink; 8] = {
    let group = Sink {
        name: "ordered",
        takes: &["fact", "note", "scheduled"],
        keeps: Some("poison"),
        is_ordered: true,
        is_once: true,
    };
    let projection = Sink { name: "ledger", takes: &["fact"], keeps: None, ..group };
    [
        Sink {
            name: "broker",
            takes: &["fact", "note", "scheduled", "poison"],
            keeps: Some("unsendable"),
            is_once: false,
            ..group
        },
        Sink { name: "journal", ..group },
        Sink { name: "inbox", is_ordered: false, ..group },
        Sink { name: "redis", is_ordered: false, is_once: false, ..group },
        Sink { name: "rebuilt", ..projection },
        Sink { name: "inline", ..projection },
        group,
        projection,
    ]
};

#[derive(Default)]
pub(crate) struct Verdict {
    committed: usize,
    lost: usize,
    phantom: usize,
    out_of_order: usize,
    repeated_effects: usize,
    stalls: usize,
    pub(crate) panics: usize,
    pub(crate) faults: usize,
}

impl History {
    /// Prints the first few of each breach.
    pub(crate) fn check(&self) -> Verdict {
        let mut verdict = Verdict { committed: self.written.len(), ..Verdict::default() };
        for sink in &SINKS {
            self.check_sink(sink, &mut verdict);
            let again = self.seen(&format!("{} again", sink.name));
            verdict.repeated_effects += self.report(sink.name, "ran for a duplicate", again);
        }
        verdict.out_of_order += self.report("a group", "before its time", &self.early);
        verdict.stalls = self.stalls.iter().inspect(|stall| println!("stalled: {stall}")).count();
        // Both follow the journal, so they must agree on the order of different keys too.
        let pairs = self.seen("ledger").iter().zip(self.seen("rebuilt"));
        let apart = pairs.filter(|(a, b)| a != b).map(|(id, _)| id).take(1);
        if verdict.has_held() {
            verdict.out_of_order += self.report("ledger", "not where `rebuilt` has it", apart);
        }
        verdict
    }

    fn check_sink(&self, sink: &Sink, verdict: &mut Verdict) {
        let (mut arrived, mut latest) = (HashSet::new(), HashMap::new());
        let (mut phantom, mut late, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
        for id in self.seen(sink.name) {
            match self.written.get(id) {
                None => phantom.push(id),
                // Its transaction failed, so it must have left nothing.
                Some(it) if sink.is_once && !sink.takes.contains(&&*it.kind) => phantom.push(id),
                Some(_) if !arrived.insert(id) => repeated.push(id),
                Some(it) if latest.insert(&it.key, it.n) > Some(it.n) => late.push(id),
                Some(_) => {}
            }
        }
        let is_kept = |id| self.kept.get(sink.name).is_some_and(|kept| kept.contains(id));
        let lost = self.written.iter().filter(|&(id, Written { kind, .. })| {
            sink.takes.contains(&&**kind) && !arrived.contains(id)
                || sink.keeps == Some(kind) && !is_kept(id)
        });
        verdict.lost += self.report(sink.name, "lost", lost.map(|(id, _)| id));
        verdict.phantom += self.report(sink.name, "never committed", phantom);
        if sink.is_ordered {
            verdict.out_of_order += self.report(sink.name, "out of order", late);
        }
        if sink.is_once {
            verdict.repeated_effects += self.report(sink.name, "repeated", repeated);
        } else {
            println!("{}: {} repeats, which it may have", sink.name, repeated.len());
        }
    }

    fn seen(&self, sink: &str) -> &[String] {
        self.seen.get(sink).map_or(&[], Vec::as_slice)
    }

    fn report<'a>(
        &self,
        sink: &str,
        breach: &str,
        ids: impl IntoIterator<Item = &'a String>,
    ) -> usize {
        let ids = Vec::from_iter(ids);
        for &id in ids.iter().take(3) {
            let what =
                self.written.get(id).map(|it| format!(", {} {} of {}", it.kind, it.n, it.key));
            println!("{sink}: {breach}, one of {}: {id}{}", ids.len(), what.unwrap_or_default());
        }
        ids.len()
    }
}

impl Verdict {
    /// A run in which nothing committed shows nothing.
    pub(crate) fn has_held(&self) -> bool {
        let breaches = self.lost + self.phantom + self.out_of_order + self.repeated_effects;
        self.committed > 0 && breaches + self.stalls + self.panics == 0
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            committed,
            lost,
            phantom,
            out_of_order,
            repeated_effects,
            stalls,
            panics,
            faults,
        } = self;
        write!(
            f,
            "committed={committed} lost={lost} phantom={phantom} out_of_order={out_of_order} \
             repeated_effects={repeated_effects} stalls={stalls} panics={panics} faults={faults}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two facts of one key, which every sink has seen in order, except one.
    fn verdict_when(sink: &str, has_seen: &[&str]) -> [usize; 4] {
        let fact = |n: i64| (n.to_string(), Written { key: "k".into(), n, kind: "fact".into() });
        let seen = SINKS.map(|Sink { name, .. }| {
            let ids = if name == sink { has_seen } else { &["1", "2"] };
            (name.to_owned(), Vec::from_iter(ids.iter().map(|id| id.to_string())))
        });
        let written = [fact(1), fact(2)].into();
        let it = History {
            written,
            seen: seen.into(),
            kept: HashMap::new(),
            early: vec![],
            stalls: vec![],
        }
        .check();
        [it.lost, it.phantom, it.out_of_order, it.repeated_effects]
    }

    #[test]
    fn each_breach_is_counted_where_it_is_one() {
        assert_eq!(verdict_when("broker", &["1", "2", "1"]), [0, 0, 0, 0]);
        assert_eq!(verdict_when("redis", &["2", "1", "1"]), [0, 0, 0, 0]);
        assert_eq!(verdict_when("redis", &["2"]), [1, 0, 0, 0]);
        assert_eq!(verdict_when("broker", &["1", "3", "2"]), [0, 1, 0, 0]);
        assert_eq!(verdict_when("broker", &["2", "1", "2"]), [0, 0, 1, 0]);
        assert_eq!(verdict_when("inbox", &["2", "1", "2"]), [0, 0, 0, 1]);
    }
}
