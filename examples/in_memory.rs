//! The whole path with no server: `cargo run --example in_memory`.

use sendoff::{
    BoxError, Consumer,
    DurabilityMode::Demo,
    Event, Message, Outbox, Relay,
    memory::{MemoryBroker, MemoryClaimer, MemoryStore},
};
use tokio::sync::watch;

#[derive(serde::Serialize, serde::Deserialize)]
struct OrderPlaced {
    id: i64,
}

impl Event for OrderPlaced {
    const TYPE: &'static str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(self.id.to_string())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (store, broker) = (MemoryStore::new(), MemoryBroker::new());
    let outbox = Outbox::builder(Demo, &store).build()?;
    let relay = Relay::builder(&store, &broker).durability(Demo).build().await?;

    let (receipts, sent) = watch::channel(0);
    let mailer = Consumer::builder("mailer", &broker, MemoryClaimer::new())
        .durability(Demo)
        .on(move |msg: Message<OrderPlaced>| {
            println!("receipt for order {}", msg.event.id);
            receipts.send_modify(|count| *count += 1);
            async { Ok::<_, BoxError>(()) }
        })
        .build()
        .await?;

    for id in 1..=3 {
        let mut tx = store.begin();
        outbox.emit(&mut tx, &OrderPlaced { id }).await?;
        if id == 2 {
            println!("order {id} rolls back");
        } else {
            tx.commit();
        }
    }

    let both_sent = async || sent.clone().wait_for(|&count| count == 2).await.is_ok();
    tokio::try_join!(relay.run_until(both_sent()), mailer.run_until(both_sent()))?;
    Ok(())
}
