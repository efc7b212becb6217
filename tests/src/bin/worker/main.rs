//! A part of sendoff in a process of its own, for tests to kill or to cap: `worker ROLE WORLD`.

mod oversized;

use std::{process::abort, sync::Arc, time::Duration};

use sendoff::{BoxError, DiscardPublisher, DurabilityMode, Message, Tx, postgres::Sqlx};
use sendoff_tests::{Step, Transport, World, servers};
use tower::util::MapResponseLayer;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let [_, role, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected a role and a world".into());
    };
    let world = World::open(name).await;
    match &**role {
        "relay" => {
            let relay = world.relay(&world.broker().await).lease(Duration::from_secs(2));
            Ok(relay
                .batch_size(40)
                .retention(Duration::from_secs(300))
                .build()
                .await?
                .run()
                .await?)
        }
        "discarding-relay" => {
            let relay = world.relay(&DiscardPublisher::new()).durability(DurabilityMode::Demo);
            Ok(relay.build().await?.run().await?)
        }
        "consumer" => consume(&world).await,
        "dying-inbox" => die_after_commit(&world).await,
        "oversized" => oversized::is_all_refused(&world).await,
        _ => Err("no such role".into()),
    }
}

async fn consume(world: &World) -> Result<(), BoxError> {
    let client = Arc::new(world.client().await);
    let handler = move |msg: Message<Step>| {
        let client = client.clone();
        async move {
            let Step { key, n } = msg.event;
            client.execute("INSERT INTO starts VALUES ($1, $2)", &[&key, &(n as i64)]).await?;
            match key.as_str() {
                "aborts" => abort(),
                "hangs" => std::future::pending().await,
                // Long enough to be running when a neighbour aborts.
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
            client
                .execute("INSERT INTO effects VALUES ($1, $2)", &[&key, &(n as i64)])
                .await
                .map(drop)
        }
    };
    let consumer = world.consumer("workers").await.lease(Duration::from_secs(1)).on(handler);
    Ok(consumer.build().await?.run().await?)
}

async fn die_after_commit(world: &World) -> Result<(), BoxError> {
    async fn affect(_: Message<Step>, mut tx: Tx<'_, Sqlx>) -> Result<(), sqlx::Error> {
        sqlx::query("INSERT INTO effects DEFAULT VALUES").execute(&mut *tx).await.map(drop)
    }
    let (url, inbox) = (&servers().rabbitmq, world.inbox().await);
    let consumer = world.group_at(Transport::RabbitMq, url, "workers", inbox).await;
    let consumer = consumer.layer(MapResponseLayer::new(|()| abort())).on_tx(affect);
    Ok(consumer.build().await?.run().await?)
}
