//! Input far past each limit. The test runs this under a cap on memory and processor time.

use sendoff::{BoxError, Entry, PlainJson, RawMessage, limits};
use sendoff_tests::{Step, World};

pub(crate) async fn is_all_refused(world: &World) -> Result<(), BoxError> {
    let huge = format!("\"{}\"", "x".repeat(64 << 20));
    let [deep, unclosed] =
        [format!("{}{}", "[".repeat(400_000), "]".repeat(400_000)), "{\"a\":".repeat(200_000)];
    let many_keys = Vec::from_iter((0..100_000).map(|n| format!("\"{n}\":\"\""))).join(",");
    let raw = || Entry::raw("t", "{}");
    let entries = [
        Entry::raw("t", &*huge),
        Entry::raw("t", &*unclosed),
        Entry::raw(&*huge, "{}"),
        raw().key(&*huge),
        raw().id(&*huge),
        raw().metadata("k", &*huge),
        (0..100_000).fold(raw(), |entry, n| entry.metadata(n.to_string(), "")),
    ];
    for (case, entry) in entries.into_iter().enumerate() {
        assert!(entry.build().unwrap_err().to_string().len() < 1000, "entry {case}");
    }
    let nested = Entry::raw("t", &*deep).build().unwrap();
    assert!(nested.decode::<Step>().is_err() && nested.decode::<serde_json::Value>().is_err());

    let envelope = String::from_utf8(raw().build().unwrap().to_envelope()).unwrap();
    let with =
        |member: String| envelope.replacen("\"payload\"", &format!("{member},\"payload\""), 1);
    let metadata =
        [format!("\"metadata\":{{{many_keys}}}"), format!("\"metadata\":{{\"a\":{deep}}}")];
    for (case, body) in
        [huge.clone(), unclosed, deep].into_iter().chain(metadata.map(with)).enumerate()
    {
        let message = RawMessage { topic: "t".into(), body: body.into(), ..RawMessage::default() };
        let content_type = Some("application/cloudevents+json".into());
        let plain = PlainJson::new().id_at("/a").entry(&message);
        for result in [message.entry(), plain, RawMessage { content_type, ..message }.entry()] {
            assert!(result.unwrap_err().to_string().len() < 1000, "message {case}");
        }
    }

    let mut client = world.client().await;
    let largest = Entry::binary("t", "a/b", vec![0; limits::PAYLOAD]).build().unwrap();
    let mut tx = client.transaction().await.unwrap();
    assert!(world.outbox.emit_entries(&mut tx, &vec![largest; 10_000]).await.is_err());
    tx.batch_execute("SET statement_timeout = '20s'").await.unwrap();
    tx.commit().await.unwrap();
    for arguments in [
        "to_json(repeat('x', 64 << 20))".to_owned(),
        "'{}', repeat('x', 64 << 20)".to_owned(),
        format!("'{{}}', metadata => '{{{many_keys}}}'"),
    ] {
        let error =
            client.batch_execute(&format!("SELECT emit('t', {arguments})")).await.unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains("over the limit"));
    }
    Ok(())
}
