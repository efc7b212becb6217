use std::time::Duration;

use sendoff::{BoxError, Entry, Message, SettlementResult};
use sendoff_tests::{Handled, Running, Step, Transport, World, dev, steps, until};

use crate::servers_to_oneself;

async fn set_size_limit(bytes: usize) {
    let set = format!(
        "application:set_env(rabbit, max_message_size, {bytes}), persistent_term:put(max_message_size, {bytes})."
    );
    dev(&["rabbitmqctl", "eval", &set]).await;
}

#[tokio::test]
async fn an_entry_over_the_brokers_limit_goes_dead_alone_and_can_be_retried() {
    let (_turn, world) = (servers_to_oneself().await, World::new().await);
    world.declare("group").await;
    set_size_limit(100_000).await;
    let entry = |n| {
        Entry::raw("step", format!("\"{}\"", "x".repeat(if n == 50 { 200_000 } else { 10 })))
            .build()
            .unwrap()
    };
    world.commit_entries(&Vec::from_iter((0..100).map(entry))).await;

    let relay = Running::relay(world.relay(&world.broker().await).max_attempts(2)).await;
    relay.reach([0, 99, 1]).await;
    set_size_limit(16 << 20).await;
    let dead = relay.handle.dead(1).await.unwrap().remove(0);
    assert!(dead.error.starts_with("the message is 200") && dead.attempts == 2, "{dead:?}");
    assert_eq!(world.value::<i64>("SELECT count(*) FROM outbox WHERE attempts > 0").await, 1);

    // A channel keeps the limit that it was opened under.
    relay.stop().await;
    let relay = Running::relay(world.relay(&world.broker().await)).await;
    assert!(relay.handle.retry(&dead.id).await.unwrap());
    relay.reach([0, 100, 0]).await;
}

#[tokio::test]
async fn a_memory_alarm_stops_neither_writers_nor_consumers_nor_shutdown() {
    let (_turn, world, handled) =
        (servers_to_oneself().await, World::new().await, Handled::default());
    let (broker, written) = (world.broker().await, steps(10, 2));
    world.declare("group").await;
    world.commit(&written[..10]).await;
    let builder = || world.relay(&broker).max_attempts(1).shutdown_timeout(Duration::from_secs(1));
    let relay = Running::relay(builder()).await;
    relay.reach([0, 10, 0]).await;

    dev(&["rabbitmqctl", "set_vm_memory_high_watermark", "0"]).await;
    world.commit(&written[10..]).await;
    until("health says so", async || relay.handle.health().to_string().contains("blocked")).await;
    assert!(relay.handle.health().is_ready());
    let consumer =
        sendoff::Consumer::builder("group", &broker, world.claimer().await).on(handled.handler());
    let _consumer = Running::consumer(consumer).await;
    handled.reach(10).await;
    relay.stop().await;

    let relay = Running::relay(builder()).await;
    dev(&["rabbitmqctl", "set_vm_memory_high_watermark", "0.4"]).await;
    relay.reach([0, 20, 0]).await;
    handled.reach(20).await;
}

#[tokio::test]
async fn a_handler_that_outlasts_the_brokers_ack_timeout_is_dead_lettered_in_the_end() {
    let (_turn, world) = (servers_to_oneself().await, World::new().await);
    let set_timeout = async |millis: u32, tick: u32| {
        let set = format!(
            "application:set_env(rabbit, consumer_timeout, {millis}), \
             application:set_env(rabbit, channel_tick_interval, {tick})."
        );
        dev(&["rabbitmqctl", "eval", &set]).await;
    };
    set_timeout(500, 200).await;
    let (results, seen) = std::sync::mpsc::channel();
    let hang = |_: Message<Step>| std::future::pending::<Result<(), BoxError>>();
    let group = world.consumer("group").await.retries(1).handler_timeout(Duration::from_secs(2));
    let group = group.on_settled(move |it| results.send(it.result).unwrap());
    let (consumer, _relay) =
        (Running::consumer(group.on(hang)).await, world.feed(Transport::RabbitMq).await);
    world.commit(&steps(1, 1)).await;
    until("it is dead", async || world.depth("group.dlq").await > 0).await;
    set_timeout(1_800_000, 60_000).await;
    assert_eq!(consumer.dead_letters(1).await[0].attempts, 2);
    assert!(
        seen.try_iter().any(|it| it == SettlementResult::NackFailed),
        "the broker took nothing back"
    );
}
