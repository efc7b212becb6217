//! A business transaction that inserts one row with a prepared statement, on 8 connections.

use std::{ops::Range, time::Instant};

use anyhow::Result;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::try_join_all;
use sendoff::{
    Event, Outbox, Transaction,
    postgres::{Pipelined, Postgres},
};
use sqlx::Connection as _;
use tokio_postgres::{NoTls, types::Type};

use crate::{
    database,
    workload::{Arrivals, Order, rate},
};

/// It divides the number of keys, so each key has one writer.
const CONNECTIONS: usize = 8;
const ROUNDS: usize = 31;
const PER_ROUND: usize = 4000;
const INSERT: &str = "INSERT INTO bench.orders VALUES ($1, $2)";

/// How the application reaches the database.
#[derive(Clone, Copy)]
pub(super) enum Driver {
    Deadpool,
    /// deadpool, with the entry sent together with the commit.
    Pipelined,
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
    let (outbox, total) = (Outbox::new(&store), super::rounds(ROUNDS) * PER_ROUND);
    let (mut with, mut without) = (0..total, total..2 * total);
    let connect = || try_join_all((0..CONNECTIONS).map(|_| Connection::open(driver)));
    let (mut ours, mut baseline) = (connect().await?, connect().await?);
    let rates = super::alternate(
        ROUNDS,
        async || place_orders(&mut ours, &mut with, Some(&outbox)).await,
        async || place_orders(&mut baseline, &mut without, None).await,
    );
    let rates = rates.await?;

    let arrivals = Arrivals::expect(total);
    database::drain(&store, &arrivals, total, arrivals.complete()).await?;
    arrivals.check().map(|()| rates)
}

async fn place_orders(
    connections: &mut Vec<Connection>,
    numbers: &mut Range<usize>,
    outbox: Option<&Outbox>,
) -> Result<f64> {
    let mut shares: [Vec<_>; CONNECTIONS] = Default::default();
    for number in numbers.take(PER_ROUND) {
        shares[number % CONNECTIONS].push((number as i64, Order::new(number)));
    }
    let began = Instant::now();
    let writers = connections.drain(..).zip(shares).map(|(mut connection, orders)| {
        let outbox = outbox.cloned();
        tokio::spawn(async move {
            for (id, order) in orders {
                connection.place(id, &order, outbox.as_ref()).await?;
            }
            Ok(connection)
        })
    });
    *connections = try_join_all(writers).await?.into_iter().collect::<Result<_>>()?;
    Ok(rate(PER_ROUND, began))
}

enum Connection {
    Deadpool { client: deadpool_postgres::Object, emits_in_sql: bool },
    Pipelined(deadpool_postgres::Object),
    TokioPostgres(tokio_postgres::Client, tokio_postgres::Statement),
    Sqlx(sqlx::PgConnection),
}

impl Connection {
    async fn open(driver: Driver) -> Result<Self> {
        let url = std::env::var("DATABASE_URL")?;
        let pool = Pool::builder(Manager::new(url.parse()?, NoTls)).build()?;
        Ok(match driver {
            Driver::Pipelined => Self::Pipelined(pool.get().await?),
            Driver::Deadpool | Driver::Sql => Self::Deadpool {
                client: pool.get().await?,
                emits_in_sql: matches!(driver, Driver::Sql),
            },
            Driver::TokioPostgres => {
                let client = database::connect().await?;
                let insert = client.prepare(INSERT).await?;
                Self::TokioPostgres(client, insert)
            }
            Driver::Sqlx => Self::Sqlx(sqlx::PgConnection::connect(&url).await?),
        })
    }

    async fn place(&mut self, id: i64, order: &Order, outbox: Option<&Outbox>) -> Result<()> {
        match self {
            Self::Deadpool { client, emits_in_sql } => {
                let mut tx = client.transaction().await?;
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&id, &order.note]).await?;
                if *emits_in_sql && outbox.is_some() {
                    let emit = "SELECT sendoff.emit($1, $2::json, aggregate_id => $3)";
                    let emit = tx.prepare_typed_cached(emit, &[const { Type::TEXT }; 3]).await?;
                    tx.execute(
                        &emit,
                        &[&Order::TYPE, &serde_json::to_string(order)?, &order.key()],
                    )
                    .await?;
                } else {
                    emit(outbox, &mut tx, order).await?;
                }
                tx.commit().await?;
            }
            Self::Pipelined(client) => {
                let mut tx = Pipelined::begin(client).await?;
                tx.execute(&tx.prepare_cached(INSERT).await?, &[&id, &order.note]).await?;
                emit(outbox, &mut tx, order).await?;
                tx.commit().await?;
            }
            Self::TokioPostgres(client, insert) => {
                let mut tx = client.transaction().await?;
                tx.execute(&*insert, &[&id, &order.note]).await?;
                emit(outbox, &mut tx, order).await?;
                tx.commit().await?;
            }
            Self::Sqlx(connection) => {
                let mut tx = connection.begin().await?;
                sqlx::query(INSERT).bind(id).bind(&order.note).execute(&mut *tx).await?;
                emit(outbox, &mut tx, order).await?;
                tx.commit().await?;
            }
        }
        Ok(())
    }
}

async fn emit(
    outbox: Option<&Outbox>,
    tx: &mut impl Transaction<Postgres>,
    order: &Order,
) -> Result<()> {
    if let Some(outbox) = outbox {
        outbox.emit(tx, order).await?;
    }
    Ok(())
}
