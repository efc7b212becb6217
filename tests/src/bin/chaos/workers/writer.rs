use std::time::{Duration, SystemTime};

use anyhow::Result;
use fastrand::Rng;
use futures_util::future::join_all;
use sendoff::{DurabilityMode, Entry, Outbox};
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Transaction};

use super::{
    UNSENDABLE, Worker,
    events::{Fact, Note},
    projections::INLINE,
};

const CONNECTIONS: u64 = 3;
const KEYS: u8 = 40;

impl Worker {
    pub(super) async fn write(&self, seed: u64) -> Result<()> {
        let (coordinator, inline) = self.coordinator(INLINE).build_inline().await?;
        let outbox =
            Outbox::builder(DurabilityMode::Durable, &self.store).inline(inline).build()?;
        let writers = (0..CONNECTIONS).map(|n| self.keep_writing(&outbox, seed * CONNECTIONS + n));
        Ok(tokio::join!(coordinator.run_until(self.stop.cancelled()), join_all(writers)).0?)
    }

    async fn keep_writing(&self, outbox: &Outbox, seed: u64) {
        let (mut random, mut connection) = (Rng::with_seed(seed), None);
        while !self.stop.is_cancelled() {
            let write = async {
                let mut client = match connection.take() {
                    Some(client) => client,
                    None => self.connect().await?,
                };
                transaction(&mut client, outbox, &mut random).await.map(|()| client)
            };
            connection = timeout(Duration::from_secs(5), write).await.ok().and_then(Result::ok);
            let pause = if connection.is_some() { random.u64(..400) } else { 300 };
            sleep(Duration::from_millis(pause)).await;
        }
    }

    async fn connect(&self) -> Result<Client> {
        let client = self.setup.client().await?;
        // So that a frozen writer does not keep its aggregate locked.
        client.batch_execute("SET idle_in_transaction_session_timeout = '3s'").await?;
        Ok(client)
    }
}

async fn transaction(client: &mut Client, outbox: &Outbox, random: &mut Rng) -> Result<()> {
    let (mut tx, key) = (client.transaction().await?, format!("k{}", random.u8(..KEYS)));
    let mut entries = Vec::new();
    let most = if random.u8(..50) == 0 { 80 } else { 4 };
    for _ in 0..random.u8(1..most) {
        entries.push(record(&tx, &key, random).await?);
    }
    outbox.emit_entries(&mut tx, &entries).await?;
    if random.u8(..40) == 0 {
        sleep(Duration::from_millis(random.u64(..1500))).await;
    }
    match random.u8(..10) {
        0 => tx.rollback().await?,
        1..5 => outbox.commit(tx).await?,
        _ => tx.commit().await?,
    }
    Ok(())
}

/// Writes the row that says what this transaction emits, and returns the entry.
async fn record(tx: &Transaction<'_>, key: &str, random: &mut Rng) -> Result<Entry> {
    // Not from the seed, which a restarted writer has again.
    let id = format!("{:016x}", fastrand::u64(..));
    let (kind, key) = match random.u16(..1000) {
        0..2 => ("unsendable", id.as_str()),
        2..5 => ("poison", key),
        5..25 => ("scheduled", id.as_str()),
        25..400 => ("note", key),
        _ => ("fact", key),
    };
    let write = "WITH aggregate AS (INSERT INTO aggregates AS a VALUES ($2, 1)
                                    ON CONFLICT (key) DO UPDATE SET n = a.n + 1 RETURNING n)
                 INSERT INTO written (id, key, n, kind) SELECT $1, $2, n, $3 FROM aggregate";
    tx.execute(write, &[&id, &key, &kind]).await?;

    let note = Note { id: id.clone(), key: key.into(), is_poison: kind == "poison", again: false };
    let entry = match kind {
        "fact" => {
            Entry::builder(&Fact { id: note.id, key: note.key, is_poison: false, again: false })
        }
        "scheduled" => Entry::builder(&note).deliver_at(SystemTime::now() + SCHEDULED_FOR),
        "unsendable" => (0..13).fold(Entry::builder(&note).topic(UNSENDABLE), |entry, n| {
            entry.metadata(n.to_string(), "x".repeat(4096))
        }),
        _ => Entry::builder(&note),
    };
    Ok(entry.id(id).build()?)
}

const SCHEDULED_FOR: Duration = Duration::from_millis(500);
