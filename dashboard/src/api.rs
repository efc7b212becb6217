//! The JSON API. Its objects are those of the command's `--json`.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::IntoResponse,
    routing::{get, post},
};
use serde_json::json;

use crate::{dashboard::App, failure::Failure, params::Params, view::Visit};

type Shared = State<Arc<App>>;

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route(
            "/api/status",
            get(async |State(app): Shared, params: Params| {
                answer(app.operator.overview(params.get("relay")).await)
            }),
        )
        .route(
            "/api/entries",
            get(async |State(app): Shared, params: Params| {
                answer(app.operator.list(&params.query()?).await)
            }),
        )
        .route(
            "/api/entries/{*id}",
            get(async |State(app): Shared, Path(id): Path<String>| answer(app.story(&id).await)),
        )
        .route(
            "/api/dead",
            get(async |State(app): Shared, params: Params| {
                answer(app.operator.dead(&params.holder()?, &params.dead_filter()?).await)
            }),
        )
        .route(
            "/api/dead/causes",
            get(async |State(app): Shared, params: Params| {
                answer(app.operator.causes(&params.holder()?).await)
            }),
        )
        .route(
            "/api/dead/letter",
            get(async |State(app): Shared, params: Params| answer(app.dead_letter(&params).await)),
        )
        .route("/api/dead/{verdict}", post(decide))
        .route(
            "/api/projections",
            get(async |State(app): Shared| answer(app.operator.projections().await)),
        )
        .route(
            "/api/projections/{name}",
            get(async |State(app): Shared, Path(name): Path<String>| {
                answer(app.operator.projection(&name).await)
            }),
        )
        .route("/api/projections/{name}/{command}", post(command))
}

fn answer<T>(result: Result<T, impl Into<Failure>>) -> Result<Json<T>, Failure> {
    result.map(Json).map_err(Into::into)
}

async fn decide(
    State(app): Shared,
    Extension(visit): Extension<Visit>,
    Path(verdict): Path<String>,
    params: Params,
) -> Result<impl IntoResponse, Failure> {
    Ok(Json(json!({ "count": app.decide(&visit, &verdict, &params).await? })))
}

async fn command(
    State(app): Shared,
    Extension(visit): Extension<Visit>,
    Path((name, command)): Path<(String, String)>,
    params: Params,
) -> Result<impl IntoResponse, Failure> {
    Ok((StatusCode::ACCEPTED, Json(app.command(&visit, name, &command, &params).await?)))
}
