//! Durability modes, and emitting without a journal.

use std::time::Duration;

use sendoff::{
    Condition, Consumer, DirectEmitter, DiscardPublisher,
    DurabilityMode::{Demo, Durable},
    Entry, Error, FailurePolicy, NoopWriter, Outbox, Relay, WriterEmitter,
    adapter::PublishError,
    memory::{MemoryBroker, MemoryClaimer, MemoryStore},
};
use sendoff_tests::{Handled, Recorder, World, step};

#[tokio::test]
async fn durable_mode_refuses_each_part_that_can_lose_entries() {
    let world = World::new().await;
    let (broker, handled) = (world.broker().await, Handled::default());
    let errors = [
        Outbox::builder(Durable, &MemoryStore::new()).build().err(),
        Outbox::builder(Durable, WriterEmitter::new(&NoopWriter)).build().err(),
        Outbox::builder(Durable, DirectEmitter::new(&broker)).build().err(),
        Relay::builder(&MemoryStore::new(), &broker).build().await.err(),
        Relay::builder(&world.store, &MemoryBroker::new()).build().await.err(),
        Relay::builder(&world.store, &DiscardPublisher::new()).build().await.err(),
        Consumer::builder("g", &broker, MemoryClaimer::new())
            .on(handled.handler())
            .build()
            .await
            .err(),
        Consumer::builder("g", &MemoryBroker::new(), world.claimer().await)
            .on(handled.handler())
            .build()
            .await
            .err(),
    ];
    for (index, error) in errors.iter().enumerate() {
        assert!(matches!(error, Some(Error::NotDurable { .. })), "{index}: {error:?}");
    }
    assert!(Outbox::builder(Durable, &world.store).build().unwrap().is_durable());
}

#[tokio::test]
async fn no_op_parts_still_validate_and_count() {
    let (store, discard) = (MemoryStore::new(), DiscardPublisher::new());
    let mut tx = store.begin();
    let noop = Outbox::builder(Demo, &NoopWriter).build().unwrap();
    noop.emit(&mut tx, &step("a", 0)).await.unwrap();
    assert!(noop.emit(&mut tx, &step("\n", 0)).await.is_err());
    Outbox::builder(Demo, DirectEmitter::new(&discard))
        .build()
        .unwrap()
        .emit(&mut tx, &step("a", 1))
        .await
        .unwrap();
    tx.commit();
    assert_eq!((store.entries().len(), discard.discarded()), (0, 1));
}

#[tokio::test]
async fn an_entrys_failure_policy_overrides_its_emitters() {
    use FailurePolicy::{FailClosed, FailOpen};
    let broker = Recorder::default();
    broker.answer(|_| Err(PublishError::Unavailable("down".into())));
    for (emitter_policy, entry_policy, is_dropped) in [
        (FailClosed, None, false),
        (FailClosed, Some(FailOpen), true),
        (FailOpen, None, true),
        (FailOpen, Some(FailClosed), false),
    ] {
        let emitter = DirectEmitter::new(&broker).failure_policy(emitter_policy);
        let entry = entry_policy
            .into_iter()
            .fold(Entry::raw("t", "{}"), |entry, policy| entry.failure_policy(policy));
        assert_eq!(emitter.publish(&entry.build().unwrap()).await.is_ok(), is_dropped);
        assert_eq!(emitter.dropped(), u64::from(is_dropped));
    }
}

#[tokio::test(start_paused = true)]
async fn health_is_degraded_while_more_than_a_twentieth_is_dropped() {
    let (broker, mut tx) = (Recorder::default(), MemoryStore::new().begin());
    broker.answer(
        |entry| if entry.key() == Some("bad") { Err(PublishError::Unroutable) } else { Ok(()) },
    );
    let emitter = DirectEmitter::new(&broker).failure_policy(FailurePolicy::FailOpen);
    let outbox = Outbox::builder(Demo, emitter).build().unwrap();
    outbox.emit_all(&mut tx, &vec![step("good", 0); 19]).await.unwrap();
    for expected in [Condition::Healthy, Condition::Degraded] {
        outbox.emit(&mut tx, &step("bad", 0)).await.unwrap();
        assert_eq!(outbox.health().check("outbox_failopen_rate").unwrap().condition, expected);
    }
    tokio::time::advance(Duration::from_secs(60)).await;
    assert_eq!(outbox.health().condition(), Condition::Healthy);
}
