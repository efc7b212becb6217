use std::{fs::File, io::Write, time::Duration};

use anyhow::Result;
use deadpool_postgres::{Object, Pool};
use sendoff::{
    Consumer, ConsumerBuilder, Disposition, Message, OnDeadLetter, SettlementResult, Start, Tx,
    adapter::{Claimer, Subscriber},
    postgres::{Inbox, TokioPostgres},
    redis::RedisClaimer,
    with_state,
};
use tokio::time::timeout;

use super::{
    Worker,
    events::{Happening, Note},
};
use crate::plants::{LateCommits, Plant};

/// A run cannot wait for the default redeliveries, which take an hour.
const REDELIVERIES: [Duration; 100] = [Duration::from_secs(5); 100];

type Name = &'static str;

async fn in_tx<const F: bool>(
    group: Name,
    message: Message<Happening<F>>,
    tx: Tx<'_, TokioPostgres>,
) -> Result<()> {
    message.event.affect(group, &tx).await
}

async fn in_batch(group: Name, batch: Vec<Message<Note>>, tx: Tx<'_, TokioPostgres>) -> Result<()> {
    for message in batch {
        message.event.affect(group, &tx).await?;
    }
    Ok(())
}

async fn without_tx<const F: bool>(pool: Pool, message: Message<Happening<F>>) -> Result<()> {
    let patience = Duration::from_secs(5);
    let client = timeout(patience, pool.get()).await??;
    let affected = timeout(patience, message.event.affect("redis", &client)).await;
    affected.inspect_err(|_| drop(Object::take(client)))?
}

impl Worker {
    pub(super) async fn consumers(
        &self,
        broker: &(impl Subscriber + Clone),
    ) -> Result<Vec<Consumer>> {
        let inbox = || Inbox::new(&self.store, self.pool.clone());
        let ordered = |name, group: ConsumerBuilder<Inbox<TokioPostgres>>| {
            let group =
                group.ordered(OnDeadLetter::Continue).on_tx(with_state(name, in_tx::<true>));
            self.build(group.on_tx(with_state(name, in_tx::<false>)))
        };
        let journal = Consumer::builder("journal", &self.store, inbox()).start_at(Start::Beginning);
        let unordered = Consumer::builder("inbox", broker, inbox())
            .on_tx(with_state("inbox", in_tx::<true>))
            .on_batch_tx(with_state("inbox", in_batch));
        let claims = RedisClaimer::builder(&self.setup.redis_url).namespace(&self.setup.name);
        let claims = claims.connect().await?;
        Ok(vec![
            ordered("ordered", Consumer::builder("ordered", broker, inbox())).await?,
            ordered("journal", journal).await?,
            self.build(unordered).await?,
            match self.setup.plant {
                Some(Plant::EarlyAck) => self.on_redis(broker, LateCommits(claims)).await?,
                _ => self.on_redis(broker, claims).await?,
            },
        ])
    }

    async fn on_redis(
        &self,
        broker: &(impl Subscriber + Clone),
        claims: impl Claimer,
    ) -> Result<Consumer> {
        let (for_facts, for_notes) = (self.pool.clone(), self.pool.clone());
        let group = Consumer::builder("redis", broker, claims)
            .on(move |message| without_tx::<true>(for_facts.clone(), message))
            .on(move |message| without_tx::<false>(for_notes.clone(), message));
        self.build(group).await
    }

    async fn build<C>(&self, group: ConsumerBuilder<C>) -> Result<Consumer> {
        let acks = File::options().append(true).create(true).open(self.setup.acks())?;
        let group = group.redeliveries(REDELIVERIES).concurrency(8).on_settled(move |settled| {
            if (settled.disposition, settled.result)
                == (Disposition::Ack, SettlementResult::Success)
                && let Some(Ok(Note { id, again, .. })) = settled.entry.map(|it| it.decode())
            {
                // One write, which a kill cannot tear.
                let line = format!("{} {again} {id}\n", settled.group);
                (&acks).write_all(line.as_bytes()).expect("the run's folder is there");
            }
        });
        Ok(self.setup.lease.into_iter().fold(group, ConsumerBuilder::lease).build().await?)
    }
}
