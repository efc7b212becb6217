//! RabbitMQ layouts of the user's own.

use std::time::Duration;

use lapin::{
    ExchangeKind,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use sendoff::{
    Consumer, Entry, Error, Message, OnDeadLetter,
    rabbitmq::{Queue, RabbitMq, RabbitMqBuilder, Route},
};
use sendoff_tests::{Handled, QUICK, Running, Step, World, servers, step, steps, until};

fn builder(world: &World) -> RabbitMqBuilder {
    RabbitMq::builder(&servers().rabbitmq).exchange(&world.name)
}

#[tokio::test]
async fn gocells_layout_is_one_configuration() {
    let (world, handled) = (World::new().await, Handled::default());
    let broker =
        builder(&world).routes(|topic| Some(Route::fanout(topic))).queues(|group, topic| {
            Some(
                Queue::classic(format!("{group}.{topic}"))
                    .argument("x-dead-letter-exchange", "gocell.events.dlx"),
            )
        });
    let (broker, topics) =
        (broker.connect().await.unwrap(), ["a", "b"].map(|it| format!("{}-{it}", world.name)));

    // As GoCell declares it, which the broker would refuse to see declared differently.
    let (channel, mut arguments) = (world.channel().await, FieldTable::default());
    arguments
        .insert("x-dead-letter-exchange".into(), AMQPValue::LongString("gocell.events.dlx".into()));
    let queue = format!("cell.{}", topics[0]);
    channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();

    let group = async || {
        topics.iter().fold(
            Consumer::builder("cell", &broker, world.claimer().await),
            |group, topic| {
                let handled = handled.clone();
                group.on_topic(topic, move |entry: Entry| {
                    handled.note(step(entry.topic(), entry.attempt() as usize));
                    async move { if entry.attempt() == 1 { Err("once") } else { Ok(()) } }
                })
            },
        )
    };
    let refused = group().await.ordered(OnDeadLetter::Continue).build().await.unwrap_err();
    assert!(refused.to_string().contains("only on one quorum queue"), "{refused}");
    let _consumer =
        Running::consumer(group().await.retries(0).redeliveries([Duration::from_millis(100)]))
            .await;
    let _relay = Running::relay(world.relay(&broker)).await;
    world.commit_entries(&[Entry::raw(&topics[0], "{}").build().unwrap()]).await;
    let theirs = r#"{"schemaVersion":"v1","id":"evt-1","eventType":"t","payload":{},"occurredAt":"2026-06-09T08:15:30Z"}"#;
    world.publish_raw(&topics[1], "", theirs.as_bytes(), Default::default()).await;

    handled.reach(4).await;
    assert!(topics.iter().all(|topic| handled.steps().contains(&step(topic, 2))));
}

#[tokio::test]
async fn an_existing_exchange_and_queue_are_waited_for_and_left_as_they_are() {
    let (world, calls) = (World::new().await, Handled::default());
    let theirs = format!("{} théirs", world.name);
    let (exchange, queue) = (theirs.clone(), theirs.clone());
    let broker = builder(&world)
        .routes(move |topic| (topic == "step").then(|| Route::existing(&exchange).key("in")))
        .queues(move |_, topic| (topic == "step").then(|| Queue::existing(&queue)));
    let broker = broker.connect().await.unwrap();
    let group = async || {
        let calls = calls.clone();
        (Consumer::builder("group", &broker, world.claimer().await)
            .backoff(QUICK)
            .retries(0)
            .redeliveries([]))
        .on_topic("other", async |_| Ok::<_, Error>(()))
        .on(move |msg: Message<Step>| {
            let is_first_call = calls.note(msg.event) == 1;
            async move { if is_first_call { Err("once") } else { Ok(()) } }
        })
    };
    assert!(group().await.build().await.unwrap_err().to_string().contains("no queue"));

    let relay = Running::relay(world.relay(&broker)).await;
    world.commit(&steps(1, 1)).await;
    world.commit_entries(&[Entry::raw("other", "{}").build().unwrap()]).await;
    relay.reach([1, 1, 0]).await;
    until("it says why", async || relay.handle.health().to_string().contains("no exchange")).await;

    let (channel, name) = (world.channel().await, || theirs.as_str().into());
    channel
        .queue_declare(name(), QueueDeclareOptions::durable(), Default::default())
        .await
        .unwrap();
    channel
        .exchange_declare(name(), ExchangeKind::Direct, Default::default(), Default::default())
        .await
        .unwrap();
    channel
        .queue_bind(name(), name(), "in".into(), Default::default(), Default::default())
        .await
        .unwrap();
    let consumer = Running::consumer(group().await).await;
    consumer.dead_letters(1).await;
    until("it is redriven", async || consumer.handle.redrive().await.unwrap() == 1).await;
    until("it runs again", async || calls.steps().len() == 2).await;
}
