//! A relay or consumer in a process of its own, for tests to kill: `worker relay|consumer WORLD`.

use std::{sync::Arc, time::Duration};

use sendoff::{BoxError, Message};
use sendoff_tests::{Step, World};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, role, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected a role and a world".into());
    };
    let world = World::open(name).await;
    if role == "relay" {
        let relay = world.relay(&world.broker().await).lease(Duration::from_secs(2)).batch_size(40);
        return Ok(relay.build().await?.run().await?);
    }

    let client = Arc::new(world.client().await);
    let handler = move |msg: Message<Step>| {
        let client = client.clone();
        async move {
            let Step { key, n } = msg.event;
            client.execute("INSERT INTO starts VALUES ($1, $2)", &[&key, &(n as i64)]).await?;
            match key.as_str() {
                "aborts" => std::process::abort(),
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
