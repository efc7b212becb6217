//! The application: sendoff with its default settings, except where a run could not wait for them.

mod consumer;
mod events;
mod projections;
mod writer;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::try_join_all;
use sendoff::{
    Format, Relay,
    adapter::{Publisher, Subscriber, Subscription},
    nats::{self, Nats},
    postgres::Postgres,
    rabbitmq::{self, RabbitMq},
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_postgres::NoTls;
use tokio_util::sync::CancellationToken;

use crate::setup::{Broker, Setup, TOPIC};

/// Its entries have more metadata than this format can carry.
const UNSENDABLE: &str = "unsendable";
const RETENTION: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Role {
    Writer,
    Relay,
    Consumer,
    Projector,
}

struct Worker {
    setup: Setup,
    store: Postgres,
    pool: Pool,
    stop: CancellationToken,
}

/// Evaluates the body with the setup's broker, whichever type that is.
macro_rules! with_broker {
    ($worker:ident, |$broker:ident| $body:expr) => {
        match $worker.setup.broker {
            Broker::Rabbitmq => {
                let $broker = &$worker.rabbitmq()?;
                $body
            }
            Broker::Nats => {
                let $broker = &$worker.nats()?;
                $body
            }
        }
    };
}

/// Creates all that must be there before the first entry.
pub(crate) async fn prepare(setup: Setup) -> Result<()> {
    let worker = Worker::new(setup).await?;
    worker.store.migrate().await?;
    for name in projections::ASYNC.into_iter().chain([projections::INLINE]) {
        projections::projection(name).migrate(&worker.store, &worker.pool).await?;
    }
    worker.async_projections().await?;
    with_broker!(worker, |broker| {
        broker.setup(&Subscription::new("tap", [TOPIC], 1)).await?;
        worker.relay(broker).await?;
        worker.consumers(broker).await.map(drop)
    })
}

pub(crate) async fn run(role: Role, setup: Setup, seed: u64) -> Result<()> {
    let logs = tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr);
    logs.with_env_filter("warn,sendoff=info,lapin=off").init();
    let mut terminate = signal(SignalKind::terminate())?;
    let worker = Worker::new(setup).await?;
    let stop = worker.stop.clone();
    tokio::spawn(async move { terminate.recv().await.inspect(|()| stop.cancel()) });

    let stopped = || worker.stop.cancelled();
    match role {
        Role::Writer => worker.write(seed).await?,
        Role::Relay => {
            with_broker!(worker, |it| worker.relay(it).await?).run_until(stopped()).await?;
        }
        Role::Consumer => {
            let all = with_broker!(worker, |broker| worker.consumers(broker).await?);
            try_join_all(all.into_iter().map(|it| it.run_until(stopped()))).await?;
        }
        Role::Projector => {
            let all = worker.async_projections().await?;
            try_join_all(all.into_iter().map(|it| it.run_until(stopped()))).await?;
        }
    }
    Ok(())
}

impl Worker {
    async fn new(setup: Setup) -> Result<Self> {
        Ok(Self {
            store: Postgres::builder(&setup.postgres_url).schema(&setup.name).connect().await?,
            pool: Pool::builder(Manager::new(setup.database()?, NoTls)).max_size(12).build()?,
            stop: CancellationToken::new(),
            setup,
        })
    }

    fn rabbitmq(&self) -> Result<RabbitMq> {
        let bare = rabbitmq::Route::topic(&self.setup.name).format(Format::Bare);
        let broker = RabbitMq::builder(&self.setup.broker_url).exchange(&self.setup.name);
        Ok(broker.routes(move |it| (it == UNSENDABLE).then(|| bare.clone())).connect_lazily()?)
    }

    fn nats(&self) -> Result<Nats> {
        let bare = nats::Route::subject(UNSENDABLE).format(Format::Bare);
        let broker = Nats::builder(&self.setup.broker_url).prefix(&self.setup.name);
        Ok(broker.routes(move |it| (it == UNSENDABLE).then(|| bare.clone())).connect_lazily()?)
    }

    async fn relay(&self, broker: &(impl Publisher + Clone)) -> Result<Relay> {
        let relay = Relay::builder(&self.store, broker).retention(RETENTION);
        let relay = if self.setup.is_packed { relay.packed(TOPIC) } else { relay };
        Ok(relay.lease(self.setup.pace()).build().await?)
    }
}
