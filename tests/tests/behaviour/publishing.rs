//! What decides an entry's order, and when it counts as published.

use std::time::{Duration, SystemTime};

use sendoff::{Condition, Entry, adapter::Publisher, rabbitmq::RabbitMq};
use sendoff_tests::{
    Handled, Proxy, Recorder, Running, Transport, World, assert_all_arrived_in_key_order, servers,
    step, steps, until,
};

#[tokio::test]
async fn the_order_of_writing_holds_whatever_the_timestamps_and_ids_say() {
    let (world, broker, written) = (World::new().await, Recorder::default(), steps(1, 1010));
    let now = SystemTime::now();
    for (steps, time) in
        [(&written[..1000], now), (&written[1000..], now - Duration::from_secs(600))]
    {
        let entry =
            |step| Entry::builder(step).id(World::new_name()).created_at(time).occurred_at(time);
        world
            .commit_entries(&Vec::from_iter(steps.iter().map(|it| entry(it).build().unwrap())))
            .await;
    }
    Running::relay(world.relay(&broker)).await.reach([0, 1010, 0]).await;
    assert_all_arrived_in_key_order(&written, &broker.steps());
}

async fn nothing_is_published_without_its_confirm(
    world: &World,
    transport: Transport,
    proxy: &Proxy,
    broker: impl Publisher + Clone,
) {
    let handled = Handled::default();
    let _consumer =
        Running::consumer(world.group(transport, "group").await.on(handled.handler())).await;
    let relay = Running::relay(world.relay(&broker).max_attempts(1)).await;
    world.commit(&[step("k", 0)]).await;
    relay.reach([0, 1, 0]).await;

    proxy.hold_answers(true);
    world.commit(&[step("k", 1), step("k", 2)]).await;
    handled.reach(2).await;
    until("it gives up", async || relay.handle.health().condition() == Condition::Degraded).await;
    assert_eq!((relay.handle.status().await.unwrap().published, handled.steps().len()), (1, 2));
    proxy.hold_answers(false);
    relay.reach([0, 3, 0]).await;
    handled.reach(3).await;
}

#[tokio::test]
async fn swallowed_confirms_publish_nothing_on_rabbitmq() {
    let (world, proxy) = (World::new().await, Proxy::to(&servers().rabbitmq).await);
    let broker =
        RabbitMq::builder(&proxy.url).exchange(&world.name).timeout(Duration::from_secs(2));
    let broker = broker.connect().await.unwrap();
    nothing_is_published_without_its_confirm(&world, Transport::RabbitMq, &proxy, broker).await;
}

#[tokio::test]
async fn swallowed_confirms_publish_nothing_on_nats() {
    let (world, proxy) = (World::new().await, Proxy::to(&servers().nats).await);
    let broker = world.nats_at(&proxy.url).timeout(Duration::from_secs(2)).connect().await.unwrap();
    nothing_is_published_without_its_confirm(&world, Transport::Nats, &proxy, broker).await;
}

#[tokio::test]
async fn rabbitmq_is_found_through_any_of_its_urls() {
    let (world, down) = (World::new().await, Proxy::to(&servers().rabbitmq).await);
    let first = Proxy::to(&servers().rabbitmq).await;
    down.refuse();
    let silent = Proxy::to(&servers().rabbitmq).await;
    silent.stall(true);
    let urls = format!("{},{},{}, {}", down.url, silent.url, first.url, servers().rabbitmq);
    let broker = RabbitMq::builder(&urls).exchange(&world.name).connect().await.unwrap();
    world.declare("group").await;
    assert_eq!(first.connections(), 1);
    first.refuse();
    world.commit(&steps(5, 1)).await;
    Running::relay(world.relay(&broker)).await.reach([0, 5, 0]).await;
}
