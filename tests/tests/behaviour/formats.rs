//! Other formats than the envelope, and other programs than sendoff.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff::{
    Consumer, ConsumerBuilder, Entry, Error, Format, PlainJson, Principal,
    rabbitmq::{RabbitMq, Route},
    redis::RedisClaimer,
};
use sendoff_tests::{Running, World, servers, until};
use serde_json::{Value, json};
use tokio::process::Command;

#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<Entry>>>);

impl Seen {
    /// Fails each entry until it has been delayed, dead-lettered and redriven, so that copies are tried too.
    async fn consume(&self, group: ConsumerBuilder<RedisClaimer>, count: usize) -> Vec<Entry> {
        let seen = self.clone();
        let group = group.retries(0).redeliveries([Duration::from_millis(100)]).on_topic(
            ">",
            move |entry: Entry| {
                let mut seen = seen.0.lock().unwrap();
                seen.push(entry.clone());
                let calls = seen.iter().filter(|it| it.id() == entry.id()).count();
                async move { if calls < 3 { Err("not yet") } else { Ok(()) } }
            },
        );
        let consumer = Running::consumer(group).await;
        consumer.dead_letters(count).await;
        let all = async || {
            consumer.handle.redrive().await.is_ok() && self.0.lock().unwrap().len() == 3 * count
        };
        until("all are handled", all).await;
        self.0.lock().unwrap().clone()
    }
}

async fn awkward_entries() -> Vec<Entry> {
    let build = async {
        [
            Entry::raw("json", " {\"b\" : 1.10}\n")
                .topic("t.json")
                .key("kéy")
                .version(2)
                .metadata("a", "line\nbreak"),
            Entry::binary("proto", "application/x-protobuf", [8, 150, 1, 0, 255])
                .aggregate_type("order"),
            Entry::binary("empty", "application/x-protobuf", []),
        ]
        .map(|entry| entry.build().unwrap())
    };
    Principal::new("ann").unwrap().tenant("acme").unwrap().scope(build).await.into()
}

#[tokio::test]
async fn every_format_carries_every_field_over_both_brokers() {
    let formats = [Format::Envelope, Format::Bare, Format::CloudEvents { source: "/shop".into() }];
    let check = async |(format, is_nats): (&Format, bool)| {
        let (world, entries) = (World::new().await, awkward_entries().await);
        let (claimer, format) = (world.claimer().await, format.clone());
        let (relay, group) = if is_nats {
            let nats = world.nats_at(&servers().nats).format(format).connect().await.unwrap();
            (world.relay(&nats), Consumer::builder("group", &nats, claimer))
        } else {
            let broker =
                RabbitMq::builder(&servers().rabbitmq).exchange(&world.name).format(format);
            let broker = broker.connect().await.unwrap();
            (world.relay(&broker), Consumer::builder("group", &broker, claimer))
        };
        world.commit_entries(&entries).await;
        let _relay = Running::relay(relay).await;
        let seen = Seen::default().consume(group, 3).await;
        assert!(seen.iter().all(|entry| entries.contains(entry)), "{seen:?}");
    };
    futures_util::future::join_all(
        formats.iter().flat_map(|it| [(it, false), (it, true)]).map(check),
    )
    .await;
}

async fn pika(world: &World, arguments: &[&str]) -> Vec<u8> {
    let mut python = Command::new(&servers().python);
    python.args([
        concat!(env!("CARGO_MANIFEST_DIR"), "/pika_client.py"),
        &servers().rabbitmq,
        &world.name,
    ]);
    let output = python.args(arguments).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[tokio::test]
async fn a_python_client_reads_each_format() {
    let world = World::new().await;
    let exchange = world.name.clone();
    let broker =
        RabbitMq::builder(&servers().rabbitmq).exchange(&world.name).routes(move |topic| {
            let format = match topic {
                "cloud" => Format::CloudEvents { source: "/shop".into() },
                "bare" => Format::Bare,
                _ => return None,
            };
            Some(Route::topic(&exchange).format(format))
        });
    let entries = ["envelope", "cloud", "bare"].map(|topic| {
        Entry::raw("order.placed", r#"{"id":7}"#)
            .topic(topic)
            .id(topic)
            .key("order-7")
            .build()
            .unwrap()
    });
    world.commit_entries(&entries).await;
    let _relay = Running::relay(world.relay(&broker.connect().await.unwrap())).await;

    let read: Value = serde_json::from_slice(&pika(&world, &["read", "3"]).await).unwrap();
    for (pointer, expected) in [
        ("/envelope/content_type", json!("application/json")),
        ("/envelope/body/payload", json!({ "id": 7 })),
        ("/envelope/body/aggregateId", json!("order-7")),
        ("/cloud/content_type", json!("application/cloudevents+json")),
        ("/cloud/body/specversion", json!("1.0")),
        ("/cloud/body/id", json!("cloud")),
        ("/cloud/body/source", json!("/shop")),
        ("/cloud/body/type", json!("order.placed")),
        ("/cloud/body/data", json!({ "id": 7 })),
        ("/bare/body", json!({ "id": 7 })),
        ("/bare/headers/sendoff-type", json!("order.placed")),
        ("/bare/headers/sendoff-key", json!("order-7")),
    ] {
        assert_eq!(read.pointer(pointer), Some(&expected), "{pointer} in {read}");
    }
}

#[tokio::test]
async fn a_python_clients_messages_are_handled_once_each() {
    let (world, seen) = (World::new().await, Seen::default());
    let noted = seen.clone();
    let consumer = (world.consumer("group").await.concurrency(1))
        .plain_json("by-property", PlainJson::new())
        .plain_json("by-field.*", PlainJson::new().id_at("/order/id").key_at("/order/id"))
        .plain_json(
            "by-function",
            PlainJson::new().event_type_at("/kind").id_from(|message, body| {
                Some(format!("{} {}", message.headers.get("shop")?, body["n"]))
            }),
        )
        .on_topic(">", move |entry| {
            noted.0.lock().unwrap().push(entry);
            async { Ok::<_, Error>(()) }
        });
    let consumer = Running::consumer(consumer).await;
    pika(&world, &["write"]).await;

    // The one without an id is sent last.
    assert!(consumer.dead_letters(1).await[0].error.contains("it has no id"));
    until("all are handled", async || seen.0.lock().unwrap().len() >= 7).await;
    consumer.stop().await;
    let describe = |entry: &Entry| {
        let id = if entry.id().starts_with("ext-") {
            &entry.metadata()["source_id"]
        } else {
            entry.id()
        };
        format!(
            "{} {id} {:?} {}",
            entry.event_type(),
            entry.key(),
            str::from_utf8(entry.payload()).unwrap()
        )
    };
    let mut seen = Vec::from_iter(seen.0.lock().unwrap().iter().map(describe));
    seen.sort();
    assert_eq!(
        seen,
        [
            r#"by-field.paid by-field.paid/7 Some("7") {"order": {"id": 7}}"#,
            r#"by-field.placed by-field.placed/7 Some("7") {"order": {"id": 7}}"#,
            r#"by-property by-property/m-1 None {"n": 1}"#,
            r#"com.example.paid 1 Some("order-7") {"n": 3}"#,
            r#"com.example.paid 1 Some("order-7") {"n": 3}"#,
            r#"order.placed py-1 None {"n": 0}"#,
            r#"refund north 2 None {"kind": "refund", "n": 2}"#,
        ]
    );
}
