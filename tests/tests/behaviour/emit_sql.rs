//! Emitting from SQL.

use std::time::{Duration, UNIX_EPOCH};

use sendoff::{Entry, EntryBuilder, limits};
use sendoff_tests::{Recorder, Running, World};

#[tokio::test]
async fn every_named_argument_reaches_the_broker() {
    let (world, broker) = (World::new().await, Recorder::default());
    let traceparent = "00-7c0e5a1d93b24f68a1d2c3e4f5061728-5d2e8f1a6b3c4790-01";
    let short: String = world.value("SELECT emit(event_type => 'order.placed', payload => '{\"id\":1}', aggregate_id => 'order-1')").await;
    world
        .execute(&format!(
            "SET datestyle = 'SQL, DMY'; SET timezone = 'Asia/Kolkata';
             SELECT emit('order.paid', ' {{\"b\" : 1.10, \"a\":\"é\"}} ', aggregate_id => 'order-1', aggregate_type => 'order',
                 topic => 'orders', id => 'mine', version => 2, metadata => '{{\"channel\": \"web\"}}',
                 occurred_at => '1970-01-02 00:00:00.000001Z', subject_id => 'auth0|1', tenant_id => 'acme',
                 session_id => 's', traceparent => '{traceparent}', request_id => 'r', correlation_id => 'c')"
        ))
        .await;
    Running::relay(world.relay(&broker)).await.reach([0, 2, 0]).await;

    let [first, full] = &broker.confirmed()[..] else { panic!() };
    assert_eq!(
        (first.id(), first.topic(), first.payload()),
        (&*short, "order.placed", &br#"{"id":1}"#[..])
    );
    assert!(short.len() == 36 && short.starts_with("evt-") && first.principal().is_anonymous());
    assert_eq!(full.payload(), r#" {"b" : 1.10, "a":"é"} "#.as_bytes());
    assert_eq!(full.occurred_at(), UNIX_EPOCH + Duration::from_micros(86_400_000_001));
    let mut envelope: serde_json::Value = serde_json::from_slice(&full.to_envelope()).unwrap();
    envelope.as_object_mut().unwrap().retain(|name, _| !name.ends_with("At") && name != "payload");
    let expected = serde_json::json!({
        "schemaVersion": "v1", "id": "mine", "aggregateId": "order-1", "aggregateType": "order",
        "eventType": "order.paid", "eventVersion": 2, "topic": "orders", "metadata": { "channel": "web" },
        "principal": { "actorId": "auth0|1", "subjectId": "auth0|1", "tenantId": "acme", "sessionId": "s" },
        "observability": { "traceId": &traceparent[3..35], "traceParent": traceparent, "requestId": "r", "correlationId": "c" },
    });
    assert_eq!(envelope, expected);
}

#[tokio::test]
async fn a_trigger_emits_with_its_row_or_not_at_all() {
    let world = World::new().await;
    world
        .execute(
            "CREATE TABLE orders (id integer);
             CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 PERFORM emit('order.placed', to_json(NEW), aggregate_id => NEW.id::text); RETURN NEW;
             END $$;
             CREATE TRIGGER announce AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION announce();
             INSERT INTO orders VALUES (1); COMMIT; BEGIN; INSERT INTO orders VALUES (2); ROLLBACK",
        )
        .await;
    let rows = "SELECT concat_ws(' ', aggregate_id, state, relay, convert_from(payload, 'UTF8')) FROM outbox";
    assert_eq!(world.column::<String>(rows).await, [r#"1 pending default {"id":1}"#]);
}

#[tokio::test]
async fn sql_and_rust_accept_the_same_entries() {
    let world = World::new().await;
    let client = world.client().await;
    let agree = async |argument: &str, value: &str, builder: EntryBuilder| {
        let arguments = match argument {
            "event_type" => "$1, '{}'".to_owned(),
            "payload" => "'t', $1::text::json".to_owned(),
            "metadata" => "'t', '{}', metadata => $1::text::jsonb".to_owned(),
            _ => format!("'t', '{{}}', {argument} => $1"),
        };
        let (sql, rust) = (
            client.execute(&format!("SELECT emit({arguments})"), &[&value]).await,
            builder.build(),
        );
        assert_eq!(sql.is_ok(), rust.is_ok(), "{argument} = {value:.40}: {sql:?} but {rust:?}");
    };
    let bare = || Entry::raw("t", "{}");

    let lengths = [0, 1, 255, 256, 257].map(|length| "a".repeat(length));
    let odd = ["A.z_0:/-", "a b", "a\n", "é", "a#", "a*", "\u{7f}", "\u{85}", "\u{a0}", "'; --"]
        .map(String::from);
    for text in lengths.iter().chain(&odd).chain(&["é".repeat(128), "é".repeat(129)]) {
        agree("event_type", text, Entry::raw(text, "{}")).await;
        agree("id", text, bare().id(text)).await;
        agree("topic", text, bare().topic(text)).await;
        agree("aggregate_id", text, bare().key(text)).await;
        agree("aggregate_type", text, bare().aggregate_type(text)).await;
    }

    let sized = [0, 1].map(|over| format!("\"{}\"", "x".repeat(limits::PAYLOAD - 2 + over)));
    let payloads = [
        "",
        "null",
        " null ",
        "0",
        "{",
        "{} {}",
        "\"\\u0000\"",
        "\"\\ud800\"",
        "1e999",
        "\u{feff}{}",
    ];
    for payload in payloads.into_iter().chain(sized.iter().map(String::as_str)) {
        agree("payload", payload, Entry::raw("t", payload)).await;
    }

    let labels = |count: usize, value: usize| {
        Vec::from_iter((0..count).map(|n| (format!("{n:04}"), "v".repeat(value))))
    };
    let reserved = limits::RESERVED_METADATA_KEYS.map(|key| vec![(key.to_owned(), String::new())]);
    let long_keys = [256, 257].map(|length| vec![("k".repeat(length), String::new())]);
    let sizes = [
        labels(64, 1),
        labels(65, 1),
        labels(1, 4096),
        labels(1, 4097),
        labels(16, 4092),
        labels(16, 4093),
    ];
    for labels in reserved.into_iter().chain(long_keys).chain(sizes) {
        let json =
            serde_json::to_string(&std::collections::BTreeMap::from_iter(labels.clone())).unwrap();
        agree(
            "metadata",
            &json,
            labels.into_iter().fold(bare(), |entry, (key, value)| entry.metadata(key, value)),
        )
        .await;
    }

    // All that SQL accepted can be read back and published.
    let written = world.value::<i64>("SELECT count(*) FROM outbox").await;
    Running::relay(world.relay(&Recorder::default())).await.reach([0, written as u64, 0]).await;
}

#[tokio::test]
async fn a_refusal_names_the_field_and_the_rule() {
    let client = World::new().await.client().await;
    for (arguments, expected) in [
        ("NULL, '{}'", "the event type must not be NULL"),
        ("'t', NULL", "the payload must not be `null`"),
        (
            "'t', to_json(repeat('x', 1048576))",
            "the payload is 1048578 bytes, over the limit of 1048576",
        ),
        ("'t', '{}', id => 'a b'", "the id may hold only"),
        ("'t', '{}', version => 0", "the version must be from 1"),
        ("'t', '{}', metadata => '{\"a\": 1}'", "the metadata must be a JSON object of strings"),
        (
            "'t', '{}', metadata => '{\"tenant_id\": \"x\"}'",
            "the metadata key `tenant_id` is reserved",
        ),
        ("'t', '{}', occurred_at => 'infinity'", "the occurred-at time must be after"),
        ("'t', '{}', tenant_id => E'a\\nb'", "the tenant_id must not hold a line break"),
    ] {
        let error = client.batch_execute(&format!("SELECT emit({arguments})")).await.unwrap_err();
        let error = error.as_db_error().unwrap();
        assert!(error.message().starts_with(expected) && error.code().code() == "22023", "{error}");
    }
}
