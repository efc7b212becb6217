/// A type that travels as the JSON payload of an entry.
///
/// ```
/// # use sendoff_outbox::Event;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct OrderPlaced { id: i64 }
///
/// impl Event for OrderPlaced {
///     const TYPE: &'static str = "order.placed";
///     fn key(&self) -> Option<String> { Some(self.id.to_string()) }
/// }
/// ```
pub trait Event {
    /// The name under which the event is stored and sent, so it outlives a rename of the type.
    const TYPE: &'static str;

    /// Where the event is published. Several types may share a topic.
    const TOPIC: &'static str = Self::TYPE;

    /// Raise it when old handlers must not read the new shape.
    const VERSION: u32 = 1;

    /// The kind of thing that the key names, such as `order`.
    const AGGREGATE_TYPE: Option<&'static str> = None;

    /// The aggregate's id. Events with one key are published in order; events without have none.
    fn key(&self) -> Option<String> {
        None
    }
}
