use anyhow::Result;
use futures_util::future::try_join_all;
use sendoff::{
    Message, Tx,
    postgres::TokioPostgres,
    projection::{Coordinator, CoordinatorBuilder, Projection},
    with_state,
};
use tokio_postgres::types::Type;

use super::{Worker, events::Fact};
use crate::history::EFFECT_COLUMNS;

/// The ledger is never rebuilt, since that would erase the evidence.
pub(super) const ASYNC: [&str; 2] = ["ledger", "rebuilt"];
pub(super) const INLINE: &str = "inline";

async fn apply(table: &str, facts: Vec<Message<Fact>>, tx: Tx<'_, TokioPostgres>) -> Result<()> {
    let ids = Vec::from_iter(facts.iter().map(|fact| &fact.event.id));
    let insert = format!("INSERT INTO {table} (id) SELECT unnest($1)");
    Ok(tx.execute_typed(&insert, &[(&ids, Type::TEXT_ARRAY)]).await.map(drop)?)
}

/// A row for each time that it applies an event.
pub(super) fn projection(name: &'static str) -> Projection<TokioPostgres> {
    Projection::new(name).table(name, EFFECT_COLUMNS).on_batch(with_state(name, apply))
}

impl Worker {
    pub(super) fn coordinator(&self, name: &'static str) -> CoordinatorBuilder<TokioPostgres> {
        Coordinator::builder(&self.store, self.pool.clone(), projection(name))
            .lease(self.setup.pace())
    }

    pub(super) async fn async_projections(&self) -> Result<Vec<Coordinator>> {
        Ok(try_join_all(ASYNC.map(|name| self.coordinator(name).build())).await?)
    }
}
