//! One event through PostgreSQL, RabbitMQ and Redis. It runs until Ctrl-C.

use sendoff::{BoxError, Consumer, Event, Message, Outbox, Relay};
use sendoff::{postgres::Postgres, rabbitmq::RabbitMq, redis::RedisClaimer};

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
    let pool = sqlx::PgPool::connect(&std::env::var("DATABASE_URL")?).await?;
    let (store, broker) = (Postgres::from_env().await?, RabbitMq::from_env().await?);
    store.migrate().await?;
    let mailer = Consumer::builder("mailer", &broker, RedisClaimer::from_env().await?);
    let mailer = mailer.on(send_receipt).build().await?;
    let relay = Relay::builder(&store, &broker).build().await?;

    let mut tx = pool.begin().await?; // your own writes go in this transaction too
    Outbox::new(&store).emit(&mut tx, &OrderPlaced { id: 1 }).await?;
    tx.commit().await?;

    tokio::try_join!(relay.run(), mailer.run())?;
    Ok(())
}
