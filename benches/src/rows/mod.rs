mod consume;
mod drain;
mod emit;
mod publish;

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};

/// Prepares, runs and checks one round, and returns its rate.
type Side = fn() -> LocalBoxFuture<'static, Result<f64>>;

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) rounds: usize,
    pub(crate) ours: Side,
    pub(crate) baseline: Side,
}

pub(crate) const ROWS: &[Row] = &[
    Row {
        name: "emit",
        unit: "transactions/s",
        rounds: 1,
        ours: || emit::with_entry().boxed_local(),
        baseline: || emit::without_entry().boxed_local(),
    },
    Row {
        name: "relay-drain",
        unit: "entries/s",
        rounds: 1,
        ours: || drain::journal().boxed_local(),
        baseline: || drain::status_column().boxed_local(),
    },
    Row {
        name: "relay-rabbitmq",
        unit: "entries/s",
        rounds: 1,
        ours: || publish::relay().boxed_local(),
        baseline: || publish::raw().boxed_local(),
    },
    Row {
        name: "consume-redis",
        unit: "entries/s",
        rounds: 1,
        ours: || consume::consumer().boxed_local(),
        baseline: || consume::raw().boxed_local(),
    },
];
