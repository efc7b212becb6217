//! A small shop on PostgreSQL, RabbitMQ and Redis. `./dev demo` runs it on servers of its own.

mod handlers;
mod open_day;
mod orders;
mod sales;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sendoff::{
    Consumer, ConsumerHandle, DirectEmitter, Entry, Outbox, Relay, Settled,
    operations::Operator,
    postgres::Postgres,
    projection::{Coordinator, CoordinatorHandle},
    rabbitmq::RabbitMq,
    redis::RedisClaimer,
};
use sqlx::PgPool;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::orders::OrderPlaced;

/// Without unique keys, so that a repeated effect would show in the totals.
const TABLES: &str = "CREATE TABLE orders (id bigint PRIMARY KEY, cents bigint NOT NULL);
                      CREATE TABLE charges (order_id bigint NOT NULL, cents bigint NOT NULL);
                      CREATE TABLE receipts (order_id bigint NOT NULL)";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("run this with `./dev demo`")?;
    let (pool, store) = (PgPool::connect(&url).await?, Postgres::connect(&url).await?);
    let (broker, claimer) = (RabbitMq::from_env().await?, RedisClaimer::from_env().await?);
    sqlx::raw_sql(TABLES).execute(&pool).await.context("the shop needs an empty database")?;
    store.migrate().await?;

    // Only so that the story below can wait for each delivery.
    let (settled, settlements) = mpsc::channel(100);
    let report = move |_: &Settled<'_>| settled.try_send(()).unwrap_or_default();

    let db = pool.clone();
    let billing = Consumer::builder("billing", &broker, claimer.clone())
        .on(move |msg| handlers::charge(db.clone(), msg))
        .on_settled(report.clone())
        .build()
        .await?;
    let db = pool.clone();
    let mailer = Consumer::builder("mailer", &broker, claimer)
        .on(move |msg| handlers::send_receipt(db.clone(), msg))
        .on_settled(report)
        .build()
        .await?;
    let relay = Relay::builder(&store, &broker).build().await?;

    let sales = sales::by_card();
    sales.migrate(&store, &pool).await?;
    let sales = Coordinator::builder(&store, pool.clone(), sales).build().await?;

    let stop = CancellationToken::new();
    let mut shop = Shop {
        pool,
        outbox: Outbox::new(&store),
        broker,
        billing: billing.handle(),
        sales: sales.handle(),
        settlements,
    };
    let (story, relay, billing, mailer, sales) = tokio::join!(
        async {
            let _stop_when_done = stop.drop_guard_ref();
            let story = timeout(Duration::from_secs(60), shop.story());
            story.await.context("a delivery never came")??;
            if std::env::args().any(|argument| argument == "--dashboard") {
                let operator = Operator::new(&store).broker(&shop.broker);
                open_day::until_ctrl_c(operator, &shop.pool, &shop.outbox).await?;
            }
            Ok(())
        },
        relay.run_until(stop.cancelled()),
        billing.run_until(stop.cancelled()),
        mailer.run_until(stop.cancelled()),
        sales.run_until(stop.cancelled()),
    );
    relay.and(billing).and(mailer).and(sales)?;
    story
}

struct Shop {
    pool: PgPool,
    outbox: Outbox,
    broker: RabbitMq,
    billing: ConsumerHandle,
    sales: CoordinatorHandle,
    settlements: mpsc::Receiver<()>,
}

impl Shop {
    async fn story(&mut self) -> Result<()> {
        println!("\nFive orders come in.");
        let mut committed = 0;
        for (id, cents, card) in [
            (1, 2500, "visa"),
            (2, 990, "visa"),
            (3, 750_000, "visa"),
            (4, 4200, "expired"),
            (5, 1510, "visa"),
        ] {
            match orders::place(
                &self.pool,
                &self.outbox,
                &OrderPlaced { id, cents, card: card.into() },
            )
            .await
            {
                Ok(_) => {
                    committed += 1;
                    println!("  shop     committed order {id}");
                }
                Err(error) => println!("  shop     rolled back order {id}, event and all: {error}"),
            }
        }
        self.both_groups_settle(committed).await;

        println!("\nOrder 1 is delivered a second time, as after a relay's crash.");
        let first = "SELECT id, payload FROM sendoff.outbox WHERE aggregate_id = '1'";
        let (id, payload): (String, Vec<u8>) = sqlx::query_as(first).fetch_one(&self.pool).await?;
        DirectEmitter::new(&self.broker)
            .publish(&Entry::raw("order.placed", payload).id(id).build()?)
            .await?;
        self.both_groups_settle(1).await;
        println!("  both groups acknowledged it without running a handler");

        println!("\nBilling's dead letters:");
        let mut dead_orders = Vec::new();
        for letter in self.billing.dead_letters(10).await? {
            let id = letter.entry()?.decode::<OrderPlaced>()?.id;
            println!(
                "  order {id}: {} ({}, attempts: {})",
                letter.error, letter.reason, letter.attempts
            );
            dead_orders.push(id);
        }
        ensure!(dead_orders == [4], "order 4 alone should be a dead letter");
        self.rebuild_sales().await?;
        self.check_totals().await
    }

    async fn rebuild_sales(&mut self) -> Result<()> {
        println!("\nSomeone empties the sales table. It is rebuilt while orders keep coming.");
        sqlx::raw_sql("DELETE FROM sales").execute(&self.pool).await?;
        let rebuilding = self.sales.rebuild().await?;
        let mut last = None;
        for id in 6..=8 {
            let order = OrderPlaced { id, cents: 1000, card: "visa".into() };
            last = Some(orders::place(&self.pool, &self.outbox, &order).await?);
            println!(
                "  shop     committed order {id}, with sales in the phase {}",
                self.sales.phase()
            );
            self.both_groups_settle(1).await;
        }
        rebuilding.finished().await?;
        self.sales.wait_for(&last.context("no order was placed")?, Duration::from_secs(10)).await?;

        let sums = "SELECT sum((state ->> 'cents')::bigint)::bigint, (SELECT sum(cents)::bigint FROM orders) FROM sales";
        let (sales, orders): (i64, i64) = sqlx::query_as(sums).fetch_one(&self.pool).await?;
        println!("  sales    is {} again, with {sales} of {orders} cents", self.sales.phase());
        ensure!(sales == orders, "the read model is off");
        Ok(())
    }

    async fn both_groups_settle(&mut self, messages: usize) {
        for _ in 0..2 * messages {
            self.settlements.recv().await;
        }
    }

    async fn check_totals(&self) -> Result<()> {
        let totals = "SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM receipts),
                             count(*), coalesce(sum(cents), 0)::bigint FROM charges";
        let totals: (i64, i64, i64, i64) = sqlx::query_as(totals).fetch_one(&self.pool).await?;
        let (orders, receipts, charges, cents) = totals;
        println!(
            "\n{orders} orders, {receipts} receipts, {charges} charges for {cents} cents, 1 dead letter."
        );
        ensure!(totals == (7, 7, 6, 2500 + 990 + 1510 + 3000), "the totals are off");
        println!("Nothing was lost, and nothing happened twice.");
        Ok(())
    }
}
