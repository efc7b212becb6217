//! What other programs see of sendoff on the broker, and what it makes of theirs.

use lapin::{
    BasicProperties,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use sendoff::{Entry, rabbitmq::RabbitMq, redis::RedisClaimer};
use sendoff_tests::{Handled, Running, World, servers, step, steps, until};

use crate::consumer::{entries, send};

#[tokio::test]
async fn a_message_is_a_persistent_envelope_with_its_id_and_type() {
    let world = World::new().await;
    world.declare("group").await;
    let entry = Entry::raw("order.placed", "{ \"z\":1.0 ,\"a\" : \"<é>\"}\n")
        .topic("step")
        .build()
        .unwrap();
    world.commit_entries(std::slice::from_ref(&entry)).await;
    let _relay = Running::relay(world.relay(&world.broker().await)).await;

    let message = world.take_raw("group", 1).await.remove(0);
    let expected = BasicProperties::default()
        .with_message_id(entry.id().into())
        .with_type("order.placed".into())
        .with_content_type("application/json".into())
        .with_delivery_mode(2);
    assert_eq!(
        message.properties.with_headers(FieldTable::default()),
        expected.with_headers(FieldTable::default())
    );
    assert_eq!((message.exchange.as_str(), message.routing_key.as_str()), (&*world.name, "step"));
    assert_eq!(Entry::from_envelope("", &message.data).unwrap(), entry);
}

#[tokio::test]
async fn a_foreign_message_is_dead_lettered_once_with_its_bytes() {
    let (world, handled) = (World::new().await, Handled::default());
    let consumer = Running::consumer(world.consumer("group").await.on(handled.handler())).await;
    let mut bodies = [
        &b""[..],
        b"{\"broken",
        b"\xff\xfe",
        br#"{"schemaVersion":"v1"}"#,
        br#"{"schemaVersion":"v2"}"#,
    ];
    let mut headers = FieldTable::default();
    headers.insert("huge".into(), AMQPValue::LongString("x".repeat(130_500).into()));
    let awkward = BasicProperties::default().with_headers(headers).with_expiration("100000".into());
    for body in bodies {
        world.publish_raw(&world.name, "step", body, awkward.clone()).await;
    }
    send(&world, &entries(&steps(1, 1))).await;
    handled.reach(1).await;

    let mut letters = consumer.dead_letters(5).await;
    letters.sort_by_key(|letter| letter.message.body.clone());
    bodies.sort();
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| &letter.message.body[..])), bodies);
    assert!(
        letters
            .iter()
            .all(|letter| letter.reason == "undecodable" && letter.error.contains("the message"))
    );

    // They fail again at once, and still a redrive ends.
    until("all are back", async || world.depth("group.dlq").await == 5).await;
    assert_eq!(consumer.handle.redrive().await.unwrap(), 5);
    assert_eq!(consumer.dead_letters(5).await.len(), 5);
}

#[tokio::test]
async fn deleted_queues_and_exchanges_are_declared_again() {
    let (world, handled) = (World::new().await, Handled::default());
    let consumer = Running::consumer(world.consumer("group").await.on(handled.handler())).await;
    let _relay = Running::relay(world.relay(&world.broker().await)).await;
    world.commit(&[step("k", 0)]).await;
    handled.reach(1).await;

    let channel = world.channel().await;
    channel.exchange_delete(world.name.as_str().into(), Default::default()).await.unwrap();
    channel.queue_delete(world.queue("group").into(), Default::default()).await.unwrap();
    world.commit(&[step("k", 1)]).await;
    handled.reach(2).await;

    channel.queue_delete(world.queue("group.dlq").into(), Default::default()).await.unwrap();
    world.publish_raw(&world.name, "step", b"junk", Default::default()).await;
    assert_eq!(consumer.dead_letters(1).await[0].message.body, "junk");
}

#[tokio::test]
async fn a_queue_of_other_arguments_is_refused_in_the_brokers_words() {
    let (world, handled) = (World::new().await, Handled::default());
    let channel = world.channel().await;
    channel
        .queue_declare(
            world.queue("group").into(),
            QueueDeclareOptions::durable(),
            Default::default(),
        )
        .await
        .unwrap();
    let error =
        world.consumer("group").await.on(handled.handler()).build().await.unwrap_err().to_string();
    assert!(error.contains("inequivalent arg"), "{error}");
}

#[tokio::test]
async fn wrong_broker_and_redis_urls_are_named_without_their_passwords() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let [rabbitmq, redis] =
        [&servers().rabbitmq, &servers().redis].map(|url| url.rsplit('@').next().unwrap());
    let errors = [
        (
            RabbitMq::connect(&format!("amqp://me:hunter2@{rabbitmq}")).await.err(),
            "refused the login",
        ),
        (
            RabbitMq::connect(&format!("{}/missing", servers().rabbitmq)).await.err(),
            "refused the login",
        ),
        (
            RabbitMq::connect(&format!("amqp://me:hunter2@{closed}")).await.err(),
            "cannot reach RabbitMQ",
        ),
        (RabbitMq::connect(&format!("http://me:hunter2@{closed}")).await.err(), "must look like"),
        (
            RedisClaimer::connect(&format!("redis://:hunter2@{redis}")).await.err(),
            "refused the login",
        ),
        (RedisClaimer::connect(&format!("redis://{redis}")).await.err(), "refused the login"),
        (
            RedisClaimer::connect(&format!("redis://:hunter2@{closed}")).await.err(),
            "cannot reach Redis",
        ),
        (RedisClaimer::connect("hunter2").await.err(), "must look like"),
    ];
    for (error, expected) in errors {
        let error = error.unwrap().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    RabbitMq::connect(&format!("{}/", servers().rabbitmq)).await.unwrap();
}
