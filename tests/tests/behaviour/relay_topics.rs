//! Topics that the broker does not take.

use lapin::{
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use sendoff::{Entry, adapter::PublishError};
use sendoff_tests::{
    Handled, Recorder, Running, Step, World, assert_all_arrived_in_key_order, step, steps, until,
};

use crate::relay::states;

fn on_topic(topic: &str, step: &Step) -> Entry {
    Entry::builder(step).topic(topic).build().unwrap()
}

#[tokio::test]
async fn an_unroutable_topic_waits_visibly_while_others_pass_and_then_catches_up() {
    let world = World::new().await;
    let (broker, others, handled) = (world.broker().await, Handled::default(), Handled::default());
    let note = others.clone();
    let other = world.consumer("others").await.on_topic("other", move |entry| {
        let noted = entry.decode().map(|step| _ = note.note(step));
        async { noted }
    });
    let _other = Running::consumer(other).await;
    let written = steps(20, 100);
    world.commit(&written[..1000]).await;
    world.commit_entries(&[on_topic("other", &step("k0", 7))]).await;

    let builder = || world.relay(&broker).max_attempts(1).retention(std::time::Duration::ZERO);
    let relay = Running::relay(builder()).await;
    others.reach(1).await;
    relay.reach([1000, 1, 0]).await;
    let health = relay.handle.health();
    assert!(
        health.is_ready() && health.to_string().contains("`step` waits: no queue is bound"),
        "{health}"
    );

    relay.stop().await;
    world.commit(&written[1000..]).await;
    let relay = Running::relay(builder()).await;
    relay.reach([2000, 1, 0]).await;
    assert_eq!(states(&world).await.iter().filter(|state| *state == "pending").count(), 2000);

    let _consumer = Running::consumer(world.consumer("late").await.on(handled.handler())).await;
    handled.reach(2000).await;
    assert_all_arrived_in_key_order(&written, &handled.steps());
    relay.reach([0, 0, 0]).await;
    until("no topic waits", async || {
        relay.handle.status().await.unwrap().waiting_topics.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_full_queue_makes_its_topic_wait_without_flooding_a_healthy_one() {
    let world = World::new().await;
    world.declare("healthy").await;
    let (channel, mut limit) = (world.channel().await, FieldTable::default());
    limit.insert("x-max-length".into(), AMQPValue::LongInt(0));
    limit.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    let full = world.queue("full");
    channel
        .queue_declare(full.as_str().into(), QueueDeclareOptions::durable(), limit)
        .await
        .unwrap();
    let bind = channel.queue_bind(
        full.as_str().into(),
        world.name.as_str().into(),
        "step".into(),
        Default::default(),
        Default::default(),
    );
    bind.await.unwrap();

    let written = steps(10, 50);
    world.commit(&written).await;
    let relay = Running::relay(world.relay(&world.broker().await).max_attempts(1)).await;
    until("two probes have gone", async || world.depth("healthy").await >= 12).await;
    relay.reach([500, 0, 0]).await;
    assert!(world.depth("healthy").await < 20);

    channel.queue_delete(full.into(), Default::default()).await.unwrap();
    relay.reach([0, 500, 0]).await;
    let arrived = world.take_raw("healthy", world.depth("healthy").await).await;
    let arrived: Vec<_> = arrived
        .iter()
        .map(|message| Entry::from_envelope("", &message.data).unwrap().decode().unwrap())
        .collect();
    assert_all_arrived_in_key_order(&written, &arrived);
}

#[tokio::test]
async fn journal_only_and_droppable_topics_never_wait() {
    let world = World::new().await;
    world.declare("group").await;
    world
        .commit_entries(&["audit", "optional", "step"].map(|topic| on_topic(topic, &step("k", 0))))
        .await;
    let relay = world
        .relay(&world.broker().await)
        .journal_only("audit")
        .drop_unroutable("optional")
        .drop_unroutable("step");
    Running::relay(relay).await.reach([0, 3, 0]).await;
    assert_eq!(
        states(&world).await,
        ["published journal_only", "published dropped", "published confirmed"]
    );
}

#[tokio::test]
async fn entries_that_were_unconfirmed_when_their_topic_began_to_wait_survive_a_restart() {
    let (world, broker, written) = (World::new().await, Recorder::default(), steps(1000, 1));
    broker.answer(|entry| match entry.key().unwrap()[1..].parse().unwrap() {
        0..250 => Err(PublishError::Unavailable("down".into())),
        _ => Err(PublishError::Unroutable),
    });
    world.commit(&written).await;
    let relay = Running::relay(world.relay(&broker)).await;
    until("the topic waits", async || {
        !relay.handle.status().await.unwrap().waiting_topics.is_empty()
    })
    .await;
    relay.stop().await;

    broker.answer(|_| Ok(()));
    Running::relay(world.relay(&broker)).await.reach([0, 1000, 0]).await;
    assert_all_arrived_in_key_order(&written, &broker.steps());
}
