//! Read models of steps. Each folds in a way that shows a missed, repeated or reordered event.

use std::collections::BTreeMap;

use sendoff::{
    DurabilityMode, Message, Outbox,
    adapter::Driver,
    postgres::{Sqlx, TokioPostgres},
    projection::{
        Coordinator, CoordinatorBuilder, CoordinatorHandle, Phase, Projection, Reducer, Tx,
    },
};

use crate::{QUICK, Running, Step, World, until};

/// Each key's digest.
pub type Model = BTreeMap<String, i64>;

fn digest(so_far: i64, n: usize) -> i64 {
    (so_far * 31 + n as i64 + 1) % 1_000_000_007
}

/// What a model must hold after these steps.
pub fn fold(steps: &[Step]) -> Model {
    steps.iter().fold(Model::new(), |mut model, Step { key, n }| {
        model
            .entry(key.clone())
            .and_modify(|so_far| *so_far = digest(*so_far, *n))
            .or_insert(digest(0, *n));
        model
    })
}

/// The fold as one statement, with the key and the number as parameters.
pub const UPSERT: &str = "INSERT INTO digests AS d VALUES ($1, $2 + 1::bigint) \
                          ON CONFLICT (key) DO UPDATE SET state = (d.state * 31 + $2 + 1) % 1000000007";

/// The projection `digests` with its table, and no handler yet.
pub fn digests<D: Driver>() -> Projection<D> {
    Projection::new("digests").table("digests", "key text PRIMARY KEY, state bigint NOT NULL")
}

/// The fold as a handler for sqlx.
pub async fn upsert(msg: Message<Step>, mut tx: Tx<'_, Sqlx>) -> Result<(), sqlx::Error> {
    sqlx::query(UPSERT)
        .bind(msg.event.key)
        .bind(msg.event.n as i64)
        .execute(&mut *tx)
        .await
        .map(drop)
}

/// The fold as a batch handler for tokio-postgres.
pub async fn upsert_all(
    batch: Vec<Message<Step>>,
    tx: Tx<'_, TokioPostgres>,
) -> anyhow::Result<()> {
    let upsert = tx.prepare(UPSERT).await?;
    for Message { event, .. } in batch {
        tx.execute(&upsert, &[&event.key, &(event.n as i64)]).await?;
    }
    Ok(())
}

/// The fold as a reducer.
pub fn reduced<D: Driver>() -> Projection<D> {
    let reducer = Reducer::new("digests")
        .on(|step: &Step| step.key.clone(), |so_far, msg| digest(so_far, msg.event.n));
    Projection::new("digests").reducer(reducer)
}

impl World {
    /// The server's URL, with the world's schema as the search path.
    pub fn url(&self) -> String {
        format!("{}?options=-csearch_path%3D{}", self.database, self.name)
    }

    /// An sqlx pool on [`url`](Self::url).
    pub async fn pool(&self) -> sqlx::PgPool {
        sqlx::PgPool::connect(&self.url()).await.unwrap()
    }

    /// A deadpool on [`url`](Self::url).
    pub fn deadpool(&self) -> deadpool_postgres::Pool {
        let manager =
            deadpool_postgres::Manager::new(self.url().parse().unwrap(), tokio_postgres::NoTls);
        deadpool_postgres::Pool::builder(manager).build().unwrap()
    }

    /// Creates the projection's table, and starts a coordinator with quick retries.
    pub async fn coordinator(
        &self,
        projection: impl Into<Projection<Sqlx>>,
    ) -> CoordinatorBuilder<Sqlx> {
        let (pool, projection) = (self.pool().await, projection.into());
        projection.migrate(&self.store, &pool).await.unwrap();
        Coordinator::builder(&self.store, pool, projection).backoff(QUICK)
    }

    /// Runs a projection inline, and returns the outbox that applies it.
    pub async fn inline(
        &self,
        projection: Projection<Sqlx>,
    ) -> (Running<CoordinatorHandle>, Outbox) {
        let (coordinator, inline) =
            self.coordinator(projection).await.build_inline().await.unwrap();
        let outbox =
            Outbox::builder(DurabilityMode::Durable, &self.store).inline(inline).build().unwrap();
        (Running::built(coordinator), outbox)
    }

    /// The rows of `digests`.
    pub async fn model(&self) -> Model {
        let rows = self
            .client()
            .await
            .query("SELECT key, state::text::bigint FROM digests", &[])
            .await
            .unwrap();
        rows.iter().map(|row| (row.get(0), row.get(1))).collect()
    }
}

impl Running<CoordinatorHandle> {
    /// Builds and runs a coordinator.
    pub async fn coordinator<D: Driver>(builder: CoordinatorBuilder<D>) -> Self {
        Self::built(builder.build().await.unwrap())
    }

    /// Runs a coordinator.
    pub fn built(coordinator: Coordinator) -> Self {
        Self::spawn(coordinator.handle(), |stop| coordinator.run_until(stop.cancelled_owned()))
    }

    /// Waits until it is live, with nothing pending.
    pub async fn caught_up(&self) {
        let is_caught_up = async || {
            let status = self.handle.status().await.unwrap();
            status.phase == Phase::Live && status.pending_events == 0
        };
        until("the projection has caught up", is_caught_up).await;
    }

    /// Waits until it is stuck, live or in a rebuild.
    pub async fn fault(&self) -> sendoff::projection::Fault {
        let fault = async || {
            let status = self.handle.status().await.unwrap();
            status.rebuild.and_then(|rebuild| rebuild.fault).or(status.fault)
        };
        crate::eventually("the projection is stuck", fault).await
    }
}
