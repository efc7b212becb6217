//! obix at its best settings: a singleton subscriber that flushes batches, and no debounce.

#[path = "../../../src/contest/contender.rs"]
mod contender;
#[allow(dead_code)]
#[path = "../../../src/workload.rs"]
mod workload;

use std::time::Duration;

use anyhow::Result;
use obix::{
    EventCtx, EventDelivery, FlushOp, Handled, InsertOrder, MailboxConfig, Outbox,
    OutboxEventJobConfig, SingletonSubscriber,
};
use sendoff::BoxError;
use sqlx::PgPool;

use crate::{
    contender::{Contender, Sink},
    workload::Order,
};

struct Obix(PgPool, Outbox<Order>);

impl SingletonSubscriber<Order> for Sink {
    type Batch = Vec<Vec<u8>>;

    async fn handle_persistent<'a>(
        &self,
        context: EventCtx<'a, Self::Batch>,
        event: &EventDelivery<Order>,
    ) -> Result<Handled<'a>, BoxError> {
        Ok(match &event.payload {
            Some(order) => context.collect(serde_json::to_vec(order)?),
            None => context.skip(),
        })
    }

    async fn flush(&self, _: &mut FlushOp<'_, InsertOrder>, batch: Self::Batch) -> Result<(), BoxError> {
        Ok(self.take(batch.iter().map(Vec::as_slice)).await?)
    }
}

impl Contender for Obix {
    async fn open(url: &str, is_new: bool) -> Result<Self> {
        let pool = PgPool::connect(url).await?;
        if is_new {
            // The benchmark finds the crate's own migrations.
            let folder = std::env::var("PEER_SOURCE")? + "/migrations";
            sqlx::migrate::Migrator::new(std::path::Path::new(&folder)).await?.run(&pool).await?;
        }
        let config = MailboxConfig::builder().notify_debounce(Duration::ZERO).build();
        Ok(Self(pool.clone(), Outbox::init(&pool, config).await?))
    }

    async fn write(&self, orders: Vec<Order>) -> Result<()> {
        let mut operation = self.1.begin_op().await?;
        self.1.publish_all_persisted(&mut operation, orders).await?;
        Ok(operation.commit().await?)
    }

    async fn relay(&self, sink: Sink, until: impl Future) -> Result<()> {
        let config = job::JobSvcConfig::builder().pool(self.0.clone()).build();
        let mut jobs = job::Jobs::init(config.map_err(anyhow::Error::msg)?).await?;
        let config = OutboxEventJobConfig::new(job::JobType::new("relay")).with_max_batch_size(2000);
        self.1.register_singleton_subscriber(&mut jobs, config, sink).await?;
        jobs.start_poll().await?;
        until.await;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    contender::compete::<Obix>(&std::env::args().nth(1).unwrap_or_default()).await
}
