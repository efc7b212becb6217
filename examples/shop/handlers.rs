//! Two groups, each of which gets every order.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyhow::{Result, bail, ensure};
use sendoff::{Message, Permanent};
use sqlx::PgPool;

use crate::orders::OrderPlaced;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

pub(crate) fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

fn say(line: String) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        println!("{line}");
    }
}

pub(crate) async fn charge(pool: PgPool, msg: Message<OrderPlaced>) -> Result<()> {
    let order = msg.event;
    check_card(&order.card).permanent()?; // no retry can help, so it is dead-lettered at once

    let insert =
        sqlx::query("INSERT INTO charges VALUES ($1, $2)").bind(order.id).bind(order.cents);
    insert.execute(&pool).await?;
    say(format!("  billing  charged order {}", order.id));
    Ok(())
}

fn check_card(card: &str) -> Result<()> {
    ensure!(card != "expired", "the card has expired");
    ensure!(card != "blocked", "the bank has declined the card");
    Ok(())
}

pub(crate) async fn send_receipt(pool: PgPool, msg: Message<OrderPlaced>) -> Result<()> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let id = msg.event.id;
    if CALLS.fetch_add(1, Ordering::Relaxed) < 2 {
        println!("  mailer   failed on order {id}, and will try again");
        bail!("the mail server timed out");
    }

    sqlx::query("INSERT INTO receipts VALUES ($1)").bind(id).execute(&pool).await?;
    say(format!("  mailer   sent the receipt for order {id}"));
    Ok(())
}
