//! A backlog to a quorum queue, persistent and confirmed.

use std::sync::Arc;

use anyhow::Result;
use sendoff::{
    Entry,
    adapter::{PublishError, Publisher, async_trait},
    postgres::Postgres,
};
use tokio::sync::watch;

use crate::{
    amqp::Amqp,
    database,
    workload::{ENTRIES, entries},
};

pub(super) async fn relay() -> Result<f64> {
    let ((_, store), amqp) = (database::backlog(ENTRIES).await?, Amqp::reset().await?);
    let rate = drain_to(&store, amqp.broker.clone()).await?;
    amqp.consume(ENTRIES).await.map(|_| rate)
}

pub(super) async fn drain_to(store: &Postgres, broker: impl Publisher) -> Result<f64> {
    let (confirmed, mut count) = watch::channel(0);
    let publisher = Counting { broker: Arc::new(broker), confirmed: Arc::new(confirmed) };
    database::drain(store, &publisher, ENTRIES, count.wait_for(|&count| count >= ENTRIES)).await
}

pub(super) async fn raw() -> Result<f64> {
    let amqp = Amqp::reset().await?;
    let rate = amqp.publish(&entries(0..ENTRIES)?).await?;
    amqp.consume(ENTRIES).await.map(|_| rate)
}

/// Tells when to stop the relay, without the cost of polling its status.
#[derive(Clone)]
struct Counting {
    broker: Arc<dyn Publisher>,
    confirmed: Arc<watch::Sender<usize>>,
}

#[async_trait]
impl Publisher for Counting {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let results = self.broker.publish(entries).await;
        self.confirmed.send_modify(|count| *count += results.iter().flatten().count());
        results
    }

    fn is_durable(&self) -> bool {
        self.broker.is_durable()
    }
}
