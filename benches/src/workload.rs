//! The events that every row uses, and the check that they all arrived in key order.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sendoff::{
    Entry, Event,
    adapter::{PublishError, Publisher, async_trait},
};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub(crate) const ENTRIES: usize = 100_000;
pub(crate) const KEYS: usize = 1000;
const PAYLOAD_BYTES: usize = 256;

/// Serialises to exactly 256 bytes, and begins with its number in nine digits.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    number: String,
    pub(crate) note: String,
}

const NUMBER: std::ops::Range<usize> = r#"{"number":""#.len()..r#"{"number":"000000000"#.len();

impl Order {
    pub(crate) fn new(number: usize) -> Self {
        let frame = r#"{"number":"000000000","note":""}"#.len();
        let note = (0..PAYLOAD_BYTES - frame).map(|_| fastrand::alphanumeric()).collect();
        Self { number: format!("{number:09}"), note }
    }

    pub(crate) fn number(&self) -> usize {
        self.number.parse().expect("`new` wrote it")
    }
}

impl Event for Order {
    const TYPE: &'static str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(key_of(self.number()))
    }
}

pub(crate) fn key_of(number: usize) -> String {
    format!("order-{}", number % KEYS)
}

/// An order's number, without parsing its JSON.
pub(crate) fn number_in(payload: &[u8]) -> usize {
    payload[NUMBER].iter().fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
}

pub(crate) fn entries(numbers: std::ops::Range<usize>) -> Result<Vec<Entry>> {
    Ok(numbers
        .map(|number| Entry::builder(&Order::new(number)).build())
        .collect::<Result<_, _>>()?)
}

pub(crate) fn rate(count: usize, began: Instant) -> f64 {
    count as f64 / began.elapsed().as_secs_f64()
}

/// Sees each payload as it arrives. As a publisher, it does nothing else.
#[derive(Clone)]
pub(crate) struct Arrivals(Arc<Shared>);

struct Shared {
    expected: usize,
    seen: Mutex<Seen>,
    complete: Notify,
}

struct Seen {
    next_of_key: Vec<usize>,
    count: usize,
    out_of_place: usize,
}

impl Arrivals {
    pub(crate) fn expect(expected: usize) -> Self {
        let seen = Seen { next_of_key: (0..KEYS).collect(), count: 0, out_of_place: 0 };
        Self(Arc::new(Shared { expected, seen: Mutex::new(seen), complete: Notify::new() }))
    }

    pub(crate) fn note<'a>(&self, payloads: impl IntoIterator<Item = &'a [u8]>) {
        let mut seen = self.0.seen.lock().expect("no holder panics");
        for payload in payloads {
            let number = number_in(payload);
            let expected = std::mem::replace(&mut seen.next_of_key[number % KEYS], number + KEYS);
            seen.out_of_place += usize::from(number != expected || payload.len() != PAYLOAD_BYTES);
            seen.count += 1;
        }
        if seen.count >= self.0.expected {
            self.0.complete.notify_one();
        }
    }

    pub(crate) async fn complete(&self) -> Result<()> {
        let complete = tokio::time::timeout(Duration::from_secs(300), self.0.complete.notified());
        complete.await.context("some entries never arrived")
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Seen { count, out_of_place, .. } = *self.0.seen.lock().expect("no holder panics");
        ensure!(count == self.0.expected, "{count} of {} entries arrived", self.0.expected);
        ensure!(out_of_place == 0, "{out_of_place} entries arrived out of key order");
        Ok(())
    }
}

#[async_trait]
impl Publisher for Arrivals {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        self.note(entries.iter().map(Entry::payload));
        vec![Ok(()); entries.len()]
    }

    // So that the relay runs with its default settings.
    fn is_durable(&self) -> bool {
        true
    }
}
