//! Entities, sensitive fields and upcasters, in memory.

use std::time::Duration;

use sendoff::{
    Catalog, Consumer,
    DurabilityMode::Demo,
    Entry, Error, Event, Message, Outbox, Sensitive,
    adapter::Publisher,
    entity::{Created, Deleted, Restored, Updated},
    memory::{MemoryBroker, MemoryClaimer, MemoryStore},
    projection::{Coordinator, Projection, Reducer},
};
use sendoff_tests::{Handled, Running, step};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
struct User {
    id: u32,
    name: String,
    password: Sensitive<String>,
}

sendoff::entity!(User, "user", |user| user.id);

#[tokio::test(start_paused = true)]
async fn an_entitys_events_keep_its_current_state_and_none_of_its_secrets() {
    let store = MemoryStore::new();
    let outbox = Outbox::builder(Demo, &store).build().unwrap();
    let users = Projection::new("users").reducer(Reducer::<User>::current_state("users"));
    let users = Coordinator::builder(&store, store.clone(), users)
        .catalog(&Catalog::new().entity::<User>());
    let running = Running::coordinator(users.durability(Demo)).await;
    let row_after = async |entry: sendoff::EntryBuilder| {
        let mut tx = store.begin();
        let token = outbox.emit_entry(&mut tx, entry.build().unwrap()).await.unwrap();
        tx.commit();
        running.handle.wait_for(&token, Duration::from_secs(5)).await.unwrap();
        store.row("users", "", "7")
    };

    let ann = User { id: 7, name: "Ann".into(), password: Sensitive::new("hunter2".into()) };
    let anne =
        User { name: "Anne".into(), password: Sensitive::new("hunter3".into()), ..ann.clone() };
    let row = |name| Some(format!(r#"{{"id":7,"name":"{name}","password":null}}"#));
    let updated = Updated::new(ann.clone(), &anne).unwrap();
    assert_eq!(serde_json::to_string(&updated.changes).unwrap(), r#"{"name":"Anne"}"#);
    assert!(!format!("{updated:?}").contains("hunter"));

    assert_eq!(row_after(Entry::builder(&Created { data: ann })).await, row("Ann"));
    assert_eq!(row_after(Entry::builder(&updated)).await, row("Anne"));
    assert_eq!(row_after(Entry::builder(&Deleted { previous: anne.clone() })).await, None);
    assert_eq!(row_after(Entry::builder(&Restored { previous: anne })).await, row("Anne"));
    running.handle.rebuild().await.unwrap().finished().await.unwrap();
    assert_eq!(store.row("users", "", "7"), row("Anne"));
    assert!(
        store
            .entries()
            .iter()
            .all(|entry| !String::from_utf8_lossy(&entry.to_envelope()).contains("hunter"))
    );
}

#[derive(Serialize, Deserialize)]
struct Price<const VERSION: u32>(usize);

impl<const VERSION: u32> Event for Price<VERSION> {
    const TYPE: &'static str = "price";
    const VERSION: u32 = VERSION;
}

#[tokio::test(start_paused = true)]
async fn upcasters_chain_for_projections_and_consumers_alike() {
    let catalog = Catalog::new()
        .upcast(|old: Price<1>| Price::<2>(old.0 * 10))
        .upcast(|old: Price<2>| Price::<3>(old.0 * 10));
    let entries = [
        Entry::builder(&Price::<1>(1)),
        Entry::builder(&Price::<2>(2)),
        Entry::builder(&Price::<3>(3)),
    ];
    let entries = entries.map(|entry| entry.key("k").build().unwrap());
    let (store, broker, handled) = (MemoryStore::new(), MemoryBroker::new(), Handled::default());

    let noted = handled.clone();
    let consumer = Consumer::builder("group", &broker, MemoryClaimer::new())
        .durability(Demo)
        .catalog(&catalog);
    let consumer = consumer.on(move |msg: Message<Price<3>>| {
        noted.note(step("k", msg.event.0));
        async { Ok::<_, Error>(()) }
    });
    let _consumer = Running::consumer(consumer).await;
    broker.publish(&entries).await;
    handled.reach(3).await;
    assert_eq!(handled.steps(), [100, 20, 3].map(|n| step("k", n)));

    let mut tx = store.begin();
    Outbox::builder(Demo, &store).build().unwrap().emit_entries(&mut tx, &entries).await.unwrap();
    tx.commit();
    let sum = Reducer::new("sum")
        .on(|_: &Price<3>| "all".to_owned(), |sum: usize, msg| sum + msg.event.0);
    let sum = Coordinator::builder(&store, store.clone(), Projection::new("sum").reducer(sum));
    Running::coordinator(sum.catalog(&catalog).durability(Demo)).await.caught_up().await;
    assert_eq!(store.row("sum", "", "all").unwrap(), "123");
}
