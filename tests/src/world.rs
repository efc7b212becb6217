use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use futures_util::StreamExt;
use lapin::{Channel, Connection, options::QueueDeclareOptions};
use sendoff::{
    Backoff, ConsumerBuilder, ConsumerHandle, Entry, Error, Event, Outbox, Relay, RelayBuilder,
    RelayHandle,
    adapter::{Publisher, Subscriber, Subscription},
    postgres::Postgres,
    rabbitmq::RabbitMq,
    redis::RedisClaimer,
};
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, NoTls, types::FromSqlOwned};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Step, Transport, servers};

/// Retries that no test has to wait for.
pub const QUICK: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(20));

/// Polls until `check` gives a value.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    timeout(Duration::from_secs(120), poll)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}

/// Polls until `holds` does.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// One test's own schema, exchange and Redis namespace, all of one name.
pub struct World {
    /// That name.
    pub name: String,
    /// Its database's URL.
    pub database: String,
    /// The journal.
    pub store: Postgres,
    /// An outbox on it.
    pub outbox: Outbox,
}

impl World {
    /// A migrated schema with a new name.
    pub async fn new() -> Self {
        let world = Self::open(&Self::new_name()).await;
        world.store.migrate().await.unwrap();
        world
    }

    /// A name that no other test has.
    pub fn new_name() -> String {
        format!("t{:016x}", RandomState::new().hash_one(()))
    }

    /// The world of this name, as it is.
    pub async fn open(name: &str) -> Self {
        Self::open_at(&servers().postgres, name).await
    }

    /// The same in another database.
    pub async fn open_at(url: &str, name: &str) -> Self {
        let store = Postgres::builder(url).schema(name).connect().await.unwrap();
        Self { name: name.to_owned(), database: url.to_owned(), outbox: Outbox::new(&store), store }
    }

    /// A new connection, with the world's schema as its search path.
    pub async fn client(&self) -> Client {
        self.try_client().await.unwrap()
    }

    /// Like [`client`](Self::client), for when the server may be down.
    pub async fn try_client(&self) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) = tokio_postgres::connect(&self.database, NoTls).await?;
        tokio::spawn(connection);
        client
            .execute("SELECT set_config('search_path', quote_ident($1), false)", &[&self.name])
            .await?;
        Ok(client)
    }

    /// Runs statements.
    pub async fn execute(&self, sql: &str) {
        self.client().await.batch_execute(sql).await.unwrap();
    }

    /// The first column of each row.
    pub async fn column<T: FromSqlOwned>(&self, sql: &str) -> Vec<T> {
        self.client().await.query(sql, &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// The first column of the first row.
    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.column(sql).await.swap_remove(0)
    }

    /// Emits the steps in one transaction.
    pub async fn commit(&self, steps: &[Step]) {
        self.commit_entries(&Vec::from_iter(
            steps.iter().map(|step| Entry::builder(step).build().unwrap()),
        ))
        .await;
    }

    /// Emits the entries in one transaction.
    pub async fn commit_entries(&self, entries: &[Entry]) {
        let mut client = self.client().await;
        let mut tx = client.transaction().await.unwrap();
        self.outbox.emit_entries(&mut tx, entries).await.unwrap();
        tx.commit().await.unwrap();
    }

    /// A relay with quick retries.
    pub fn relay(&self, publisher: &(impl Publisher + Clone)) -> RelayBuilder {
        Relay::builder(&self.store, publisher).backoff(QUICK)
    }

    /// The broker, on the world's exchange.
    pub async fn broker(&self) -> RabbitMq {
        RabbitMq::builder(&servers().rabbitmq).exchange(&self.name).connect().await.unwrap()
    }

    /// A claimer in the world's namespace.
    pub async fn claimer(&self) -> RedisClaimer {
        RedisClaimer::builder(&servers().redis).namespace(&self.name).connect().await.unwrap()
    }

    /// A consumer on RabbitMQ and Redis, with quick retries and no redeliveries.
    pub async fn consumer(&self, group: &str) -> ConsumerBuilder<RedisClaimer> {
        self.group(Transport::RabbitMq, group).await
    }

    /// Declares a group for steps, with no consumer.
    pub async fn declare(&self, group: &str) {
        self.broker().await.setup(&Subscription::new(group, [Step::TYPE], 1)).await.unwrap();
    }

    /// The name of a group's queue.
    pub fn queue(&self, group: &str) -> String {
        format!("{}.{group}", self.name)
    }

    /// A channel, in confirm mode, for doing what sendoff would not.
    pub async fn channel(&self) -> Channel {
        let connection =
            Connection::connect(&servers().rabbitmq, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    /// Publishes any bytes.
    pub async fn publish_raw(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: lapin::BasicProperties,
    ) {
        let channel = self.channel().await;
        let publish = channel.basic_publish(
            exchange.into(),
            key.into(),
            Default::default(),
            body,
            properties,
        );
        assert!(publish.await.unwrap().await.unwrap().is_ack());
    }

    /// Takes this many messages from a group's queue.
    pub async fn take_raw(&self, group: &str, count: usize) -> Vec<lapin::message::Delivery> {
        let channel = self.channel().await;
        channel.basic_qos(500, Default::default()).await.unwrap();
        let consumer = channel.basic_consume(
            self.queue(group).into(),
            "".into(),
            Default::default(),
            Default::default(),
        );
        let (mut consumer, mut taken) = (consumer.await.unwrap(), Vec::new());
        while taken.len() < count {
            let delivery =
                timeout(Duration::from_secs(120), consumer.next()).await.unwrap().unwrap().unwrap();
            delivery.ack(Default::default()).await.unwrap();
            taken.push(delivery);
        }
        channel.close(200, "done".into()).await.unwrap();
        taken
    }

    /// How many messages are ready in a group's queue.
    pub async fn depth(&self, group: &str) -> usize {
        let (channel, passive) = (self.channel().await, QueueDeclareOptions::default().passive());
        let queue =
            channel.queue_declare(self.queue(group).into(), passive, Default::default()).await;
        queue.unwrap().message_count() as usize
    }
}

/// A relay or consumer in a task. Dropping it drops the task, with no shutdown.
pub struct Running<Handle> {
    /// Its handle.
    pub handle: Handle,
    stop: CancellationToken,
    task: AbortOnDropHandle<Result<(), Error>>,
}

impl<Handle> Running<Handle> {
    pub(crate) fn spawn<F>(handle: Handle, run: impl FnOnce(CancellationToken) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let stop = CancellationToken::new();
        Self { handle, task: AbortOnDropHandle::new(tokio::spawn(run(stop.clone()))), stop }
    }

    /// Signals it at once; the future ends when it has stopped.
    pub fn stop(self) -> impl Future<Output = Handle> {
        self.stop.cancel();
        async {
            self.task.await.unwrap().unwrap();
            self.handle
        }
    }
}

impl Running<RelayHandle> {
    /// Builds and runs a relay.
    pub async fn relay(builder: RelayBuilder) -> Self {
        let relay = builder.build().await.unwrap();
        Self::spawn(relay.handle(), |stop| relay.run_until(stop.cancelled_owned()))
    }

    /// Waits for these counts of pending, published and dead entries, with none claimed.
    pub async fn reach(&self, counts: [u64; 3]) {
        let reached = async || {
            let status = self.handle.status().await;
            status.is_ok_and(|status| {
                status.claiming == 0 && [status.pending, status.published, status.dead] == counts
            })
        };
        until(&format!("pending, published and dead are {counts:?}"), reached).await;
    }
}

impl Running<ConsumerHandle> {
    /// Builds and runs a consumer.
    pub async fn consumer<C>(builder: ConsumerBuilder<C>) -> Self {
        let consumer = builder.build().await.unwrap();
        Self::spawn(consumer.handle(), |stop| consumer.run_until(stop.cancelled_owned()))
    }

    /// Waits for this many dead letters.
    pub async fn dead_letters(&self, count: usize) -> Vec<sendoff::DeadLetter> {
        let look = async || {
            self.handle.dead_letters(100).await.ok().filter(|letters| letters.len() >= count)
        };
        eventually(&format!("there are {count} dead letters"), look).await
    }
}
