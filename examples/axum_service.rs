//! An order service on axum and sqlx, with health routes and graceful shutdown. It needs only
//! `DATABASE_URL`, and listens on `ADDRESS`, by default 127.0.0.1:3000.
//!
//! ```sh
//! curl -H 'x-user: ann' --json '{"item": "lamp"}' localhost:3000/orders
//! curl localhost:3000/reservations
//! ```

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use sendoff::{
    BoxError, Consumer, ConsumerHandle, Event, Message, Outbox, Principal, PrincipalLayer, Tx,
    postgres::{Inbox, Postgres, Sqlx},
};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS web_orders (id bigserial PRIMARY KEY, item text NOT NULL);
    CREATE TABLE IF NOT EXISTS reservations (order_id bigint, item text, ordered_by text, request_id text)";

#[derive(Deserialize)]
struct NewOrder {
    item: String,
}

#[derive(Serialize, Deserialize)]
struct OrderReceived {
    id: i64,
    item: String,
}

impl Event for OrderReceived {
    const TYPE: &'static str = "order.received";

    fn key(&self) -> Option<String> {
        Some(self.id.to_string())
    }
}

#[derive(Clone)]
struct App {
    pool: PgPool,
    outbox: Outbox,
    stock: ConsumerHandle,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt()
        .with_env_filter("warn,sendoff=info")
        .with_writer(std::io::stderr)
        .init();
    let url = std::env::var("DATABASE_URL")?;
    let (pool, store) = (PgPool::connect(&url).await?, Postgres::connect(&url).await?);
    store.migrate().await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;

    let stock = Consumer::builder("stock", &store, Inbox::new(&store, pool.clone()));
    // Fewer than the pool has connections, so that requests always find one.
    let stock = stock.on_tx(reserve).concurrency(4).build().await?;
    let router = Router::new()
        .route("/orders", post(place_order))
        .route("/reservations", get(reservations))
        .layer(PrincipalLayer::new(principal))
        .route("/healthz", get(async || "alive"))
        .route("/readyz", get(readiness))
        .with_state(App { pool, outbox: Outbox::new(&store), stock: stock.handle() });

    let address = std::env::var("ADDRESS").unwrap_or_else(|_| "127.0.0.1:3000".to_owned());
    let (listener, mut terminate) =
        (TcpListener::bind(address).await?, signal(SignalKind::terminate())?);
    println!("listening on {}", listener.local_addr()?);
    let signalled = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    };

    // Requests finish first, and then the handlers that are running.
    let served = CancellationToken::new();
    let serve = async {
        let _then_stop = served.drop_guard_ref();
        axum::serve(listener, router).with_graceful_shutdown(signalled).await
    };
    let (serving, consuming) = tokio::join!(serve, stock.run_until(served.cancelled()));
    serving?;
    Ok(consuming?)
}

/// A real service reads what its authentication has put in `request.extensions`.
fn principal(request: &Parts) -> Option<Principal> {
    Principal::new(request.headers.get("x-user")?.to_str().ok()?).ok()
}

async fn place_order(
    State(app): State<App>,
    Json(order): Json<NewOrder>,
) -> Result<Json<i64>, Failure> {
    let mut tx = app.pool.begin().await?;
    let insert = sqlx::query_scalar("INSERT INTO web_orders (item) VALUES ($1) RETURNING id");
    let id = insert.bind(&order.item).fetch_one(&mut *tx).await?;
    app.outbox.emit(&mut tx, &OrderReceived { id, item: order.item }).await?;
    app.outbox.commit(tx).await?;
    Ok(Json(id))
}

/// Its row commits with the record that the message is done, so there is exactly one.
async fn reserve(msg: Message<OrderReceived>, mut tx: Tx<'_, Sqlx>) -> Result<(), sqlx::Error> {
    let insert = sqlx::query("INSERT INTO reservations VALUES ($1, $2, $3, $4)")
        .bind(msg.event.id)
        .bind(&msg.event.item)
        .bind(msg.entry.principal().subject_id())
        .bind(msg.entry.observability().request_id());
    insert.execute(&mut *tx).await.map(drop)
}

type Reservation = (i64, String, Option<String>, Option<String>);

async fn reservations(State(app): State<App>) -> Result<Json<Vec<Reservation>>, Failure> {
    let newest = sqlx::query_as("SELECT * FROM reservations ORDER BY order_id DESC LIMIT 100");
    Ok(Json(newest.fetch_all(&app.pool).await?))
}

async fn readiness(State(app): State<App>) -> (StatusCode, String) {
    let health = app.stock.health();
    let status = if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, health.condition().to_string())
}

struct Failure(BoxError);

impl<E: std::error::Error + Send + Sync + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        eprintln!("a request failed: {}", self.0);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}
