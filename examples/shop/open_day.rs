//! With `--dashboard`, the shop stays open, and can be watched.

use anyhow::Result;
use sendoff::{
    Observability, Outbox, Principal,
    dashboard::{Access, Dashboard},
    operations::Operator,
};
use sqlx::PgPool;
use tokio::{
    net::TcpListener,
    time::{Duration, sleep},
};

use crate::orders::{self, OrderPlaced};

pub(crate) async fn until_ctrl_c(operator: Operator, pool: &PgPool, outbox: &Outbox) -> Result<()> {
    // Anyone on this machine may act. A real service asks its own authentication here.
    let dashboard = Dashboard::new(operator).authorize(|_| Access::Operator("demo".to_owned()));
    let app = axum::Router::new().nest("/outbox", dashboard.router()?);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("\nThe shop stays open until Ctrl-C: http://{}/outbox", listener.local_addr()?);
    crate::handlers::be_quiet();
    tokio::select! {
        served = axum::serve(listener, app) => Ok(served?),
        failed = keep_ordering(pool, outbox) => failed,
        signal = tokio::signal::ctrl_c() => Ok(signal?),
    }
}

/// Orders come in waves, and now and then a card is bad.
async fn keep_ordering(pool: &PgPool, outbox: &Outbox) -> Result<()> {
    for id in 100_i64.. {
        let card = match id % 401 {
            0 | 150 => "expired",
            300 => "blocked",
            rest => ["visa", "mastercard", "amex"][rest as usize % 3],
        };
        let order = OrderPlaced { id, cents: 500 + id * 137 % 9000, card: card.into() };
        let customer = Principal::new(format!("customer-{}", id % 97))?;
        let customer = customer.tenant(["north", "south", "online"][id as usize / 2 % 3])?;
        let request = Observability::new().request(format!("req-{id}"))?;
        customer.scope(request.scope(orders::place(pool, outbox, &order))).await?;
        sleep(Duration::from_secs_f64(0.03 + 0.02 * (id as f64 / 150.0).sin())).await;
    }
    Ok(())
}
