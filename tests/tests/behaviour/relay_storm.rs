//! Seeded storms of every kind of answer, with relays stopped and dropped in their midst.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use sendoff::{
    DurabilityMode, Entry, Relay,
    adapter::{PublishError, RelayStore},
    conformance::StoreFixture,
};
use sendoff_tests::{
    QUICK, Recorder, Running, Step, World, assert_all_arrived_in_key_order, step, until,
};

use crate::conformance::{InMemory, InPostgres};

async fn storm(fixture: &impl StoreFixture<Store: RelayStore>, seed: u64, longest_pause: u64) {
    println!("seed {seed}");
    // The thread's generator also draws the jitter.
    fastrand::seed(seed);
    let (store, broker, mut random) =
        (fixture.new_store().await, Recorder::default(), fastrand::Rng::with_seed(seed));
    let (calm, mut weather, mut closed) =
        (Arc::new(AtomicBool::new(false)), random.fork(), HashSet::new());
    let (is_calm, topics_wait) = (calm.clone(), !seed.is_multiple_of(3));
    broker.take(Duration::from_millis(2));
    broker.answer(move |entry| match weather.u16(..1000) {
        _ if is_calm.load(Ordering::Relaxed) => Ok(()),
        0..5 if topics_wait && closed.insert(entry.topic().to_owned()) => {
            Err(PublishError::Refused("full".into()))
        }
        500.. if closed.remove(entry.topic()) => Ok(()),
        10..15 => Err(PublishError::Unavailable("down".into())),
        80..200 if !closed.is_empty() => Err(PublishError::Unavailable("down".into())),
        _ if closed.contains(entry.topic()) => Err(PublishError::Unroutable),
        20..80 => Err(PublishError::Invalid("bad".into())),
        _ => Ok(()),
    });
    let batch_size = [3, 20, 1000][random.usize(..3)];
    let start = async || {
        let relay = Relay::builder(&store, &broker).durability(DurabilityMode::Demo);
        let relay = if seed % 4 < 2 { relay } else { relay.packed("red").packed("green") };
        Running::relay(
            relay.batch_size(batch_size).backoff(QUICK).max_attempts(2).retention(Duration::ZERO),
        )
        .await
    };
    let revive = async || {
        for dead in store.dead("default", 1000).await.unwrap() {
            store.retry("default", &dead.id).await.unwrap();
        }
    };

    let (mut relay, mut written) = (start().await, Vec::new());
    for _ in 0..25 {
        let first = written.len();
        for n in first..first + random.usize(1..40) {
            let (topic, key) =
                (["red", "green", "blue"][random.usize(..3)], random.usize(..12).saturating_sub(4));
            let entry = Entry::builder(&step(&format!("k{key}"), n)).topic(topic);
            let keyless =
                Entry::raw(topic, serde_json::to_vec(&step(&format!("alone{n}"), n)).unwrap());
            written.push(if key == 7 { keyless } else { entry }.build().unwrap());
        }
        fixture.write(&store, &written[first..], async { true }).await.unwrap();
        tokio::time::sleep(Duration::from_millis(random.u64(..longest_pause))).await;
        match random.u8(..8) {
            0 => drop(std::mem::replace(&mut relay, start().await)),
            1 => drop(std::mem::replace(&mut relay, start().await).stop().await),
            2 | 3 => revive().await,
            _ => {}
        }
    }

    calm.store(true, Ordering::Relaxed);
    let is_done = async || {
        revive().await;
        let status = store.status("default").await.unwrap();
        status.pending + status.claiming + status.dead == 0 && status.waiting_topics.is_empty()
    };
    until("all is published", is_done).await;
    // A waiting topic may be passed by others, so then the order holds within each topic.
    let ordered = |entries: &[Entry]| -> Vec<Step> {
        let scoped = |entry: &Entry, Step { key, n }| {
            step(&[&*key, if topics_wait { entry.topic() } else { "" }].concat(), n)
        };
        entries.iter().map(|entry| scoped(entry, entry.decode().unwrap())).collect()
    };
    assert_all_arrived_in_key_order(&ordered(&written), &ordered(&broker.confirmed()));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_lost_or_reordered_in_memory() {
    for seed in 0..150 {
        storm(&InMemory, seed, [20, 300, 1500][seed as usize / 3 % 3]).await;
    }
}

#[tokio::test]
async fn nothing_is_lost_or_reordered_in_postgres() {
    let fixture = InPostgres(World::new().await);
    futures_util::future::join_all((0..4).map(|seed| storm(&fixture, seed, 300))).await;
}
