//! The v1 wire format.

use std::time::{Duration, UNIX_EPOCH};

use proptest::{prelude::*, test_runner::RngSeed};
use sendoff_outbox::{Entry, EntryError, Observability, Principal, limits};
use serde_json::{Value, json};

const FULL: &str = concat!(
    r#"{"schemaVersion":"v1","id":"evt-1","aggregateId":"order-7","aggregateType":"order","#,
    r#""eventType":"order.placed","topic":"orders","payload":{"cents":990},"metadata":{"a":"1","b":"2"},"#,
    r#""observability":{"traceId":"0af7651916cd43dd8448eb211c80319c","#,
    r#""traceParent":"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01","requestId":"r","correlationId":"c/1"},"#,
    r#""principal":{"actorId":"staff:1","subjectId":"user:2","tenantId":"acme","sessionId":"s"},"#,
    r#""occurredAt":"2026-03-04T05:06:07Z","createdAt":"2026-03-04T05:06:07.123456789Z"}"#,
);

/// The full envelope with one member replaced.
fn with(name: &str, value: Value) -> Result<Entry, EntryError> {
    let mut envelope: Value = serde_json::from_str(FULL).unwrap();
    envelope[name] = value;
    Entry::from_envelope("arrived.on", &serde_json::to_vec_pretty(&envelope).unwrap())
}

#[test]
fn a_full_envelope_is_written_back_byte_for_byte() {
    let entry = Entry::from_envelope("", FULL.as_bytes()).unwrap();
    assert_eq!(
        (entry.key(), entry.version(), entry.principal().actor_id()),
        (Some("order-7"), 1, Some("staff:1"))
    );
    assert_eq!(String::from_utf8(entry.to_envelope()).unwrap(), FULL);
}

#[test]
fn a_bare_entry_writes_only_what_is_always_written() {
    let time = UNIX_EPOCH + Duration::from_millis(250);
    let entry =
        Entry::raw("t", "0").id("i").occurred_at(time).created_at(UNIX_EPOCH).build().unwrap();
    let expected = concat!(
        r#"{"schemaVersion":"v1","id":"i","eventType":"t","topic":"t","payload":0,"observability":{},"principal":{},"#,
        r#""occurredAt":"1970-01-01T00:00:00.25Z","createdAt":"1970-01-01T00:00:00Z"}"#,
    );
    assert_eq!(String::from_utf8(entry.to_envelope()).unwrap(), expected);
}

#[test]
fn what_go_would_accept_is_accepted() {
    let envelope =
        br#" {"SCHEMAVERSION": "v1", "Id": "i", "eventtype": "t", "aggregateId": "", "topic": null,
        "payload": {"a": 1} , "metadata": {"k": null}, "principal": {"TenantID": "acme", "role": 5},
        "unknown": [1], "occurredAt": "1970-01-01T02:00:01+02:00"}"#;
    let entry = Entry::from_envelope("", envelope).unwrap();
    assert_eq!((entry.key(), entry.topic(), entry.payload()), (None, "t", &br#"{"a": 1}"#[..]));
    assert_eq!((&*entry.metadata()["k"], entry.principal().tenant_id()), ("", Some("acme")));
    assert_eq!([entry.occurred_at(), entry.created_at()], [UNIX_EPOCH + Duration::from_secs(1); 2]);
    assert_eq!(with("topic", Value::Null).unwrap().topic(), "arrived.on");
}

#[test]
fn a_malformed_trace_is_left_out() {
    let zero_span = "00-0af7651916cd43dd8448eb211c80319c-0000000000000000-01";
    for traceparent in
        ["junk", zero_span, "00-0AF7651916CD43DD8448EB211C80319C-b7ad6b7169203331-01"]
    {
        let entry =
            with("observability", json!({ "traceParent": traceparent, "requestId": "r" })).unwrap();
        assert_eq!(
            (entry.observability().traceparent(), entry.observability().request_id()),
            (None, Some("r"))
        );
    }
}

#[test]
fn each_breach_is_refused_by_name_and_without_its_value() {
    for (name, value, expected) in [
        ("schemaVersion", json!("v2"), "`schemaVersion` must be"),
        ("schemaVersion", Value::Null, "`schemaVersion` must be"),
        ("id", json!(""), "`id` is missing"),
        ("id", json!("a secret"), "the id may hold only"),
        ("eventType", Value::Null, "`eventType` is missing"),
        ("eventVersion", json!(0), "the version must be"),
        ("eventVersion", json!("secret"), "`eventVersion` is invalid"),
        ("topic", json!("t".repeat(256)), "the topic is 256 bytes"),
        ("aggregateId", json!("secret\n"), "the key must not hold"),
        ("payload", Value::Null, "`payload` is missing"),
        ("payload", json!("x".repeat(limits::PAYLOAD)), "the payload is"),
        ("payload", json!("x".repeat(limits::ENVELOPE)), "the envelope is"),
        ("metadata", json!({ "a": 1 }), "`metadata` is invalid"),
        ("metadata", json!({ "tenant_id": "secret" }), "`tenant_id` is reserved"),
        ("principal", json!({ "tenantId": "secret\0" }), "`principal` is invalid"),
        ("occurredAt", json!("0001-01-01T00:00:00Z"), "`occurredAt` is missing"),
        ("createdAt", json!("secret"), "`createdAt` is not an RFC 3339 time"),
    ] {
        let error = with(name, value).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("secret"), "{name}: {error}");
    }
}

#[test]
fn nesting_as_deep_as_the_size_allows_overflows_nothing() {
    let half = limits::PAYLOAD / 2;
    let entry = Entry::raw("t", "[".repeat(half) + &"]".repeat(half)).build().unwrap();
    assert_eq!(Entry::from_envelope("", &entry.to_envelope()).unwrap(), entry);
    assert!(entry.decode::<Value>().unwrap_err().to_string().contains("recursion limit"));
}

#[test]
fn the_largest_entry_fits_an_envelope() {
    let largest = Entry::raw("t", format!("\"{}\"", "x".repeat(limits::PAYLOAD - 2)));
    let entry = (0..16)
        .fold(largest, |entry, n| entry.metadata(format!("{n:04}"), "\u{1}".repeat(4092)))
        .build()
        .unwrap();
    assert_eq!(Entry::from_envelope("", &entry.to_envelope()).unwrap(), entry);
}

fn json_text() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        "(true|false|-?[1-9][0-9]{0,30}(\\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?)",
        any::<String>().prop_map(|text| json!(text).to_string()),
    ];
    let value = leaf.prop_recursive(3, 12, 4, |inner| {
        (prop::collection::vec(inner, 0..4), "[ \n\t\r]{0,2}", any::<bool>()).prop_map(
            |(items, space, is_array)| {
                let member = |item: &String| {
                    if is_array { item.clone() } else { format!("\"k\"{space}:{item}") }
                };
                let items = items.iter().map(member).collect::<Vec<_>>().join(&format!(",{space}"));
                if is_array { format!("[{items}]") } else { format!("{{{space}{items}}}") }
            },
        )
    });
    ("[ \n\t\r]{0,2}", value, "[ \n\t\r]{0,2}")
        .prop_map(|(before, value, after)| before + &value + &after)
}

prop_compose! {
    fn entries()(
        [id, event_type, topic, request] in prop::array::uniform4("[A-Za-z0-9._:/-]{1,40}"),
        [key, subject, tenant] in prop::array::uniform3("\\PC{1,20}"),
        payload in json_text(),
        version in 1..4_u32,
        metadata in prop::collection::btree_map("[^\0_]{0,8}", "[^\0]{0,20}", 0..4),
        micros in 0..250_000_000_000_000_000_u64,
    ) -> Entry {
        let entry = Entry::raw(event_type, payload).id(id).topic(topic).key(key).version(version);
        let entry = metadata.into_iter().fold(entry, |entry, (key, value)| entry.metadata(key, value));
        let build = async { entry.occurred_at(UNIX_EPOCH + Duration::from_micros(micros)).build().unwrap() };
        let build = Observability::new().request(request).unwrap().scope(build);
        let build = Principal::new(subject).unwrap().tenant(tenant).unwrap().scope(build);
        futures_util::FutureExt::now_or_never(build).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_entry_comes_back_the_same(entry in entries()) {
        prop_assert_eq!(Entry::from_envelope("elsewhere", &entry.to_envelope()), Ok(entry));
    }

    #[test]
    fn a_damaged_envelope_is_refused_or_is_a_valid_entry(entry in entries(), damage: Vec<(prop::sample::Index, u8)>) {
        let mut envelope = entry.to_envelope();
        for (place, byte) in damage.into_iter().take(2) {
            *place.get_mut(&mut envelope) = byte;
        }
        if let Ok(decoded) = Entry::from_envelope("", &envelope) {
            prop_assert_eq!(Entry::from_envelope("", &decoded.to_envelope()), Ok(decoded));
        }
    }
}
