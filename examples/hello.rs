//! One event, with PostgreSQL as the only server. It runs until Ctrl-C.

use sendoff::postgres::{Inbox, Postgres};
use sendoff::{BoxError, Consumer, Event, Message, Outbox};

#[derive(serde::Serialize, serde::Deserialize)]
struct OrderPlaced {
    id: i64,
}

impl Event for OrderPlaced {
    const TYPE: &'static str = "order.placed";
}

async fn send_receipt(msg: Message<OrderPlaced>) -> Result<(), BoxError> {
    println!("receipt for order {}", msg.event.id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL")?;
    let (pool, store) = (sqlx::PgPool::connect(&url).await?, Postgres::connect(&url).await?);
    store.migrate().await?;
    let mailer = Consumer::builder("mailer", &store, Inbox::new(&store, pool.clone()));
    let mailer = mailer.on(send_receipt).build().await?;

    let mut tx = pool.begin().await?; // your own writes go in this transaction too
    Outbox::new(&store).emit(&mut tx, &OrderPlaced { id: 1 }).await?;
    tx.commit().await?;

    Ok(mailer.run().await?)
}
