//! A business transaction that inserts one row with a prepared statement, on 8 connections.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::try_join_all;
use sendoff::{Event, Outbox};
use sqlx::Connection;
use tokio::{sync::Barrier, time::timeout};
use tokio_postgres::{NoTls, types::Type};

use crate::{
    database,
    workload::{Arrivals, Order, rate},
};

/// It divides the number of keys, so each key has one writer.
const CONNECTIONS: usize = 8;
const ROUNDS: usize = 15;
const PER_ROUND: usize = 8000;
const INSERT: &str = "INSERT INTO bench.orders VALUES ($1, $2)";

/// How the application reaches the database.
#[derive(Clone, Copy)]
pub(super) enum Driver {
    Deadpool,
    TokioPostgres,
    Sqlx,
    /// deadpool, calling `sendoff.emit`.
    Sql,
}

pub(super) async fn run(driver: Driver) -> Result<[f64; 2]> {
    let (admin, store) = database::reset().await?;
    admin
        .batch_execute("CREATE TABLE bench.orders (id bigint PRIMARY KEY, note text NOT NULL)")
        .await?;
    database::settle(&admin).await?;

    // Short rounds on tables that keep growing, because a disk's speed drifts within seconds.
    let (outbox, total) = (Outbox::new(&store), ROUNDS * PER_ROUND);
    let (mut with, mut without) = (0..total, total..2 * total);
    let rates = super::alternate(
        ROUNDS,
        async || place_orders(driver, &mut with, Some(&outbox)).await,
        async || place_orders(driver, &mut without, None).await,
    );
    let rates = rates.await?;

    let arrivals = Arrivals::expect(total);
    database::drain(&store, &arrivals, total, arrivals.complete()).await?;
    arrivals.check().map(|()| rates)
}

async fn place_orders(
    driver: Driver,
    numbers: &mut Range<usize>,
    outbox: Option<&Outbox>,
) -> Result<f64> {
    let mut shares: [Vec<_>; CONNECTIONS] = Default::default();
    for number in numbers.take(PER_ROUND) {
        shares[number % CONNECTIONS].push((number as i64, Order::new(number)));
    }
    let connected = Arc::new(Barrier::new(CONNECTIONS + 1));
    let writers = shares
        .map(|orders| tokio::spawn(write(driver, orders, outbox.cloned(), connected.clone())));
    let all_connected = timeout(Duration::from_secs(30), connected.wait());
    let began = all_connected.await.map(|_| Instant::now())?;
    try_join_all(writers).await?.into_iter().collect::<Result<()>>()?;
    Ok(rate(PER_ROUND, began))
}

async fn write(
    driver: Driver,
    orders: Vec<(i64, Order)>,
    outbox: Option<Outbox>,
    connected: Arc<Barrier>,
) -> Result<()> {
    let url = std::env::var("DATABASE_URL")?;
    match driver {
        Driver::Deadpool | Driver::Sql => {
            let mut client =
                Pool::builder(Manager::new(url.parse()?, NoTls)).build()?.get().await?;
            connected.wait().await;
            for (id, order) in orders {
                let mut tx = client.transaction().await?;
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&id, &order.note]).await?;
                match (&outbox, driver) {
                    (Some(_), Driver::Sql) => {
                        let emit = "SELECT sendoff.emit($1, $2::json, aggregate_id => $3)";
                        let emit =
                            tx.prepare_typed_cached(emit, &[const { Type::TEXT }; 3]).await?;
                        tx.execute(
                            &emit,
                            &[&Order::TYPE, &serde_json::to_string(&order)?, &order.key()],
                        )
                        .await?;
                    }
                    (Some(outbox), _) => drop(outbox.emit(&mut tx, &order).await?),
                    (None, _) => {}
                }
                tx.commit().await?;
            }
        }
        Driver::TokioPostgres => {
            let mut client = database::connect().await?;
            let insert = client.prepare(INSERT).await?;
            connected.wait().await;
            for (id, order) in orders {
                let mut tx = client.transaction().await?;
                tx.execute(&insert, &[&id, &order.note]).await?;
                if let Some(outbox) = &outbox {
                    outbox.emit(&mut tx, &order).await?;
                }
                tx.commit().await?;
            }
        }
        Driver::Sqlx => {
            let mut connection = sqlx::PgConnection::connect(&url).await?;
            connected.wait().await;
            for (id, order) in orders {
                let mut tx = connection.begin().await?;
                sqlx::query(INSERT).bind(id).bind(&order.note).execute(&mut *tx).await?;
                if let Some(outbox) = &outbox {
                    outbox.emit(&mut tx, &order).await?;
                }
                tx.commit().await?;
            }
        }
    }
    Ok(())
}
