//! Seeded mixes of late commits, rollbacks, crashes, pruning and rebuilds.

use std::time::Duration;

use futures_util::future::join_all;
use sendoff::{Entry, Outbox};
use sendoff_tests::{Recorder, Running, Step, World, models::*, step};

/// Returns what committed. Each writer has keys of its own, so their order is known.
async fn write(
    world: &World,
    outbox: &Outbox,
    writer: u64,
    mut random: fastrand::Rng,
) -> Vec<Step> {
    let (pool, mut committed) = (world.pool().await, Vec::new());
    for turn in 0..50 {
        let steps = Vec::from_iter(
            (0..random.usize(1..5))
                .map(|n| step(&format!("w{writer}-{}", random.u8(..3)), turn * 5 + n)),
        );
        let mut tx = pool.begin().await.unwrap();
        outbox.emit_all(&mut tx, &steps).await.unwrap();
        outbox.emit_entry(&mut tx, Entry::raw("prunable", "{}").build().unwrap()).await.unwrap();
        tokio::time::sleep(Duration::from_millis(random.u64(..60))).await;
        if random.u8(..6) > 0 {
            tx.commit().await.unwrap();
            committed.extend(steps);
        }
    }
    committed
}

async fn storm(seed: u64) {
    let (world, mut random, is_inline) =
        (World::new().await, fastrand::Rng::with_seed(seed), seed >= 4);
    let start = async || {
        let projection = if seed.is_multiple_of(2) { reduced() } else { digests().on(upsert) };
        match is_inline {
            true => world.inline(projection).await,
            false => (
                Running::coordinator(world.coordinator(projection).await.batch_size(25)).await,
                world.outbox.clone(),
            ),
        }
    };
    let _pruner = Running::relay(world.relay(&Recorder::default()).retention(Duration::ZERO)).await;
    let (mut running, outbox) = start().await;
    let writers = join_all((0..3).map(|writer| write(&world, &outbox, writer, random.fork())));
    let upsets = async {
        for _ in 0..10 {
            let request = running.handle.rebuild();
            let _may_be_running =
                if is_inline || random.bool() { request.await } else { request.in_place().await };
            tokio::time::sleep(Duration::from_millis(random.u64(..300))).await;
            if random.bool() {
                running = start().await.0;
            }
        }
    };
    let (committed, ()) = tokio::join!(writers, upsets);

    running.caught_up().await;
    assert_eq!(world.model().await, fold(&committed.concat()), "seed {seed}");
    let status = running.handle.status().await.unwrap();
    assert!(
        status.last_rebuild_at.is_some() && status.last_error.is_none(),
        "seed {seed}: {status:?}"
    );
}

#[tokio::test]
async fn the_model_equals_a_plain_fold_of_what_committed() {
    for seed in 0..8 {
        storm(seed).await;
    }
}
