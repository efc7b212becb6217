//! Whatever bytes a broker delivers, no decoder panics, and what one accepts can be sent on unchanged.

use sendoff::{Entry, Format, PlainJson, RawMessage, adapter::pack};

/// Gives the bytes to each decoder, and returns how many took them.
pub(crate) fn check(bytes: &[u8]) -> usize {
    let message = |body: &[u8]| RawMessage {
        topic: "topic".into(),
        id: Some("id".into()),
        body: body.to_vec().into(),
        ..RawMessage::default()
    };
    let cloud_event =
        RawMessage { content_type: Some("application/cloudevents+json".into()), ..message(bytes) };
    // For the bare format, the first line is the header.
    let (header, body) = bytes.split_at(bytes.iter().position(|it| *it == b'\n').unwrap_or(0));
    let header = ("sendoff-envelope".into(), String::from_utf8_lossy(header).into());
    let bare = RawMessage { headers: [header].into(), ..message(body) };
    let decoded = [
        message(bytes).entry(),
        cloud_event.entry(),
        bare.entry(),
        PlainJson::new().entry(&message(bytes)),
        PlainJson::new().id_at("/id").key_at("/a/0").event_type_at("/type").entry(&message(bytes)),
        Entry::raw("topic", bytes).build(),
    ];
    let whole = Entry::binary("topic", "a/b", bytes).build();
    for part in whole.iter().filter_map(|it| pack::open(it).ok()).flatten() {
        part.entry().iter().for_each(survives_each_format);
    }
    for error in decoded.iter().filter_map(|it| it.as_ref().err()) {
        assert!(!error.to_string().contains(char::is_control), "an error is not one line");
    }
    decoded.iter().flatten().inspect(|entry| survives_each_format(entry)).count()
}

fn survives_each_format(entry: &Entry) {
    for format in [Format::Envelope, Format::CloudEvents { source: "/".into() }, Format::Bare] {
        // Only for metadata that is too large for headers.
        let Ok(encoded) = format.encode(entry) else { return assert_eq!(format, Format::Bare) };
        let message = RawMessage {
            content_type: Some(encoded.content_type.into()),
            headers: encoded.headers.into_iter().map(|(name, it)| (name.into(), it)).collect(),
            body: encoded.body.into(),
            ..RawMessage::default()
        };
        assert_eq!(message.entry().as_ref(), Ok(entry), "{format:?}");
    }
}
