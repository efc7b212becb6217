//! A business transaction that inserts one row with a prepared statement, on 8 connections.

use std::time::Instant;

use anyhow::Result;
use futures_util::future::try_join_all;
use sendoff::{Outbox, postgres::Postgres};

use crate::{
    database,
    workload::{Arrivals, ENTRIES, Order, rate},
};

/// It divides the number of keys, so each key has one writer.
const CONNECTIONS: usize = 8;

pub(super) async fn with_entry() -> Result<f64> {
    let (rate, store) = place_orders(true).await?;
    let arrivals = Arrivals::expect(ENTRIES);
    database::drain(&store, &arrivals, ENTRIES, arrivals.complete()).await?;
    arrivals.check().map(|()| rate)
}

pub(super) async fn without_entry() -> Result<f64> {
    Ok(place_orders(false).await?.0)
}

async fn place_orders(emits: bool) -> Result<(f64, Postgres)> {
    let (admin, store) = database::reset().await?;
    admin
        .batch_execute("CREATE TABLE bench.orders (id bigint PRIMARY KEY, note text NOT NULL)")
        .await?;
    database::settle(&admin).await?;
    let clients = try_join_all((0..CONNECTIONS).map(|_| database::connect())).await?;
    let share =
        |first| (first..ENTRIES).step_by(CONNECTIONS).map(|n| (n as i64, Order::new(n))).collect();
    let shares: Vec<Vec<_>> = (0..CONNECTIONS).map(share).collect();

    let began = Instant::now();
    let writers = clients.into_iter().zip(shares).map(|(mut client, orders)| {
        let outbox = emits.then(|| Outbox::new(&store));
        tokio::spawn(async move {
            let insert = client.prepare("INSERT INTO bench.orders VALUES ($1, $2)").await?;
            for (id, order) in orders {
                let mut tx = client.transaction().await?;
                tx.execute(&insert, &[&id, &order.note]).await?;
                if let Some(outbox) = &outbox {
                    outbox.emit(&mut tx, &order).await?;
                }
                tx.commit().await?;
            }
            anyhow::Ok(())
        })
    });
    try_join_all(writers).await?.into_iter().collect::<Result<()>>()?;
    Ok((rate(ENTRIES, began), store))
}
