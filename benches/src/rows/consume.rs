//! A full quorum queue to a handler that only checks it.

use std::{convert::Infallible, time::Instant};

use anyhow::Result;
use sendoff::{Consumer, Message, redis::RedisClaimer};

use crate::{
    amqp::{Amqp, GROUP},
    workload::{Arrivals, ENTRIES, Order, entries, rate},
};

async fn full_queue() -> Result<Amqp> {
    let redis = redis::Client::open(std::env::var("REDIS_URL")?)?;
    redis::cmd("FLUSHALL").exec(&mut redis.get_connection()?)?;
    let amqp = Amqp::reset().await?;
    amqp.publish(&entries(0..ENTRIES)?).await.map(|_| amqp)
}

pub(super) async fn consumer() -> Result<f64> {
    let (amqp, arrivals) = (full_queue().await?, Arrivals::expect(ENTRIES));
    let seen = arrivals.clone();
    let consumer = Consumer::builder(GROUP, &amqp.broker, RedisClaimer::from_env().await?)
        .on(move |msg: Message<Order>| {
            seen.note([msg.entry.payload()]);
            async { Ok::<_, Infallible>(()) }
        })
        .build()
        .await?;
    let began = Instant::now();
    consumer.run_until(arrivals.complete()).await?;
    let rate = rate(ENTRIES, began);
    arrivals.check().map(|()| rate)
}

pub(super) async fn raw() -> Result<f64> {
    full_queue().await?.consume(ENTRIES).await
}
