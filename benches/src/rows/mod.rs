mod consume;
mod drain;
mod emit;
mod inbox;
mod nats;
mod operate;
mod publish;
mod rebuild;

use std::sync::OnceLock;

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};

use self::{
    emit::Driver,
    operate::Question::{Command, Page},
};

/// Replaces each row's own number of rounds.
pub(crate) static ROUNDS: OnceLock<usize> = OnceLock::new();

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    /// Returns our rate and the baseline's.
    pub(crate) run: fn() -> LocalBoxFuture<'static, Result<[f64; 2]>>,
}

macro_rules! asking {
    ($name:literal, $question:expr) => {
        Row { name: $name, unit: "answers/s", run: || operate::run($question).boxed_local() }
    };
}

pub(crate) const ROWS: &[Row] = &[
    Row { name: "emit", unit: "transactions/s", run: || emit::run(Driver::Deadpool).boxed_local() },
    Row {
        name: "emit-sqlx",
        unit: "transactions/s",
        run: || emit::run(Driver::Sqlx).boxed_local(),
    },
    Row {
        name: "emit-tokio-postgres",
        unit: "transactions/s",
        run: || emit::run(Driver::TokioPostgres).boxed_local(),
    },
    Row { name: "emit-sql", unit: "transactions/s", run: || emit::run(Driver::Sql).boxed_local() },
    Row {
        name: "relay-drain",
        unit: "entries/s",
        run: || alternate(5, drain::journal, drain::status_column).boxed_local(),
    },
    Row {
        name: "relay-rabbitmq",
        unit: "entries/s",
        run: || alternate(5, publish::relay, publish::raw).boxed_local(),
    },
    Row {
        name: "relay-nats",
        unit: "entries/s",
        run: || alternate(5, nats::relay, nats::raw).boxed_local(),
    },
    Row {
        name: "consume-redis",
        unit: "entries/s",
        run: || alternate(9, consume::consumer, consume::raw).boxed_local(),
    },
    Row {
        name: "consume-inbox",
        unit: "entries/s",
        run: || alternate(5, inbox::one_by_one, inbox::hand_written).boxed_local(),
    },
    Row {
        name: "consume-inbox-batch",
        unit: "entries/s",
        run: || alternate(5, inbox::in_batches, inbox::hand_written).boxed_local(),
    },
    Row {
        name: "consume-postgres",
        unit: "entries/s",
        run: || alternate(3, inbox::from_the_journal, inbox::job_table).boxed_local(),
    },
    Row {
        name: "rebuild-handler",
        unit: "events/s",
        run: || alternate(3, rebuild::handler, rebuild::one_by_one).boxed_local(),
    },
    Row {
        name: "rebuild-reducer",
        unit: "events/s",
        run: || alternate(3, rebuild::reducer, rebuild::one_by_one).boxed_local(),
    },
    // Last, since the other rows would vacuum their five million entries.
    asking!("operate-status", Command("status")),
    asking!("operate-show", Command("show evt-20003")),
    asking!("operate-list", Command("list")),
    asking!("operate-list-pending", Command("list --state pending")),
    asking!("operate-list-dead", Command("list --state dead")),
    asking!("operate-list-topic", Command("list --topic order.3")),
    asking!("operate-list-key", Command("list --key order-77")),
    asking!("operate-list-spread", Command("list --key spread")),
    asking!("operate-list-tenant", Command("list --tenant rare")),
    asking!("operate-list-time", Command("list --until 2020-01-01T06:00Z")),
    asking!("operate-dead-list", Command("dead list")),
    asking!("operate-page-overview", Page("/")),
    asking!("operate-page-entries", Page("/entries")),
    asking!("operate-page-pending", Page("/entries?state=pending")),
    asking!("operate-page-entry", Page("/entries/evt-20003")),
    asking!("operate-page-dead", Page("/dead")),
    asking!("operate-page-letters", Page("/dead/letters?relay=default")),
    asking!("operate-page-projections", Page("/projections")),
];

/// The median rate of each side. They take turns to go first, so a drifting machine favours neither.
async fn alternate(
    rounds: usize,
    mut ours: impl AsyncFnMut() -> Result<f64>,
    mut baseline: impl AsyncFnMut() -> Result<f64>,
) -> Result<[f64; 2]> {
    let rounds = ROUNDS.get().copied().unwrap_or(rounds);
    let mut rates = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            rates[side].push(if side == 0 { ours().await? } else { baseline().await? });
        }
    }
    Ok(rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rounds / 2]
    }))
}
