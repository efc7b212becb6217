//! The service that takes orders. Each order and its event commit together, or not at all.

use anyhow::{Result, ensure};
use sendoff::{Event, Outbox, Token};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

#[derive(Serialize, Deserialize)]
pub(crate) struct OrderPlaced {
    pub(crate) id: i64,
    pub(crate) cents: i64,
    pub(crate) card: String,
}

impl Event for OrderPlaced {
    const TYPE: &'static str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(self.id.to_string())
    }
}

pub(crate) async fn place(pool: &PgPool, outbox: &Outbox, order: &OrderPlaced) -> Result<Token> {
    let mut tx = pool.begin().await?;
    let insert = sqlx::query("INSERT INTO orders VALUES ($1, $2)").bind(order.id).bind(order.cents);
    insert.execute(&mut *tx).await?;
    let token = outbox.emit(&mut tx, order).await?;

    // Returning early drops the transaction, and the event with it.
    ensure!(order.cents <= 100_000, "over the credit limit");
    tx.commit().await?;
    Ok(token)
}
