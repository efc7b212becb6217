//! cf-gears-toolkit-db at its best settings: 2 partitions, batches of 2,000, and no pacing.

#[path = "../../../src/contest/contender.rs"]
mod contender;
#[allow(dead_code)]
#[path = "../../../src/workload.rs"]
mod workload;

use std::time::Duration;

use anyhow::Result;
use sendoff::adapter::async_trait;
use tokio::sync::watch;
use toolkit_db::{
    ConnectOpts, Db, connect_db,
    migration_runner::run_migrations_for_testing,
    outbox::{
        Batch, HandlerResult, LeasedHandler, Outbox, OutboxHandle, Partitions, Records, WorkerTuning,
        in_transaction, outbox_migrations,
    },
};

use crate::{
    contender::{Contender, Sink},
    workload::Order,
};

const QUEUE: &str = "orders";

/// Its writer comes with its workers, so a stopped one writes the backlog.
struct Gears {
    db: Db,
    running: watch::Sender<Option<std::sync::Arc<Outbox>>>,
    idle: std::sync::Arc<Outbox>,
}

#[async_trait]
impl LeasedHandler for Sink {
    async fn handle(&self, batch: &mut Batch<'_>) -> HandlerResult {
        let messages = batch.next_chunk(batch.len());
        let count = messages.len() as u32;
        self.take(messages.iter().map(|it| it.payload.as_slice())).await.expect("the sink takes all");
        batch.ack_chunk(count);
        HandlerResult::Success
    }
}

async fn start(db: &Db, sink: Sink) -> Result<OutboxHandle> {
    let unpaced = |tuning: WorkerTuning| {
        let zero = Duration::ZERO;
        tuning.batch_size(2000).min_interval(zero).active_interval(zero).ramp_step(zero)
    };
    let builder = Outbox::builder(db.clone())
        .processor_tuning(unpaced(WorkerTuning::processor_high_throughput()))
        .sequencer_tuning(unpaced(WorkerTuning::sequencer_high_throughput()));
    Ok(builder.queue(QUEUE, Partitions::of(2)).leased(sink).done().start().await?)
}

impl Contender for Gears {
    async fn open(url: &str, is_new: bool) -> Result<Self> {
        let db = connect_db(url, ConnectOpts::default()).await?;
        if is_new {
            run_migrations_for_testing(&db, outbox_migrations()).await?;
        }
        let handle = start(&db, Sink::expecting(0)).await?;
        let idle = handle.outbox().clone();
        handle.stop().await;
        Ok(Self { db, running: watch::Sender::new(None), idle })
    }

    async fn write(&self, orders: Vec<Order>) -> Result<()> {
        let outbox = self.running.borrow().clone().unwrap_or_else(|| self.idle.clone());
        in_transaction(&self.db, |tx| {
            Box::pin(async move {
                let mut records = Records::to(QUEUE).payload_type("application/json");
                for order in &orders {
                    records = records.push(order.number() as u32 % 2, serde_json::to_vec(order)?);
                }
                anyhow::Ok(((), outbox.enqueue_batch(tx, records.build()?).await?))
            })
        })
        .await
    }

    async fn relay(&self, sink: Sink, until: impl Future) -> Result<()> {
        let handle = start(&self.db, sink).await?;
        self.running.send_replace(Some(handle.outbox().clone()));
        until.await;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    contender::compete::<Gears>(&std::env::args().nth(1).unwrap_or_default()).await
}
