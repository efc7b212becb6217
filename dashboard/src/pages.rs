use std::sync::Arc;

use askama::Template;
use axum::{
    Extension, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use futures_util::future::try_join_all;
use sendoff_operations::{
    Causes, Dead, Finding, Kind, Overview, Page, ProjectionView, Stage, Story, span,
};

use crate::{
    chart::Chart,
    dashboard::App,
    failure::Failure,
    login,
    params::Params,
    view::{Visit, lag, number, render, words},
};

type Shared = State<Arc<App>>;
type Visitor = Extension<Visit>;
type Answer = Result<Response, Failure>;

const HOLDER: [&str; 3] = ["relay", "group", "transport"];

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/", get(overview))
        .route("/login", post(login::sign_in))
        .route("/entries", get(entries))
        .route(
            "/entries/{*id}",
            get(async |app, visit, Path(id): Path<String>| story(app, visit, &id).await),
        )
        .route("/dead", get(causes))
        .route("/dead/letters", get(letters))
        .route("/dead/letter", get(letter))
        .route("/dead/{verdict}", post(decide))
        .route("/projections", get(projections))
        .route("/projections/{name}/{command}", post(command))
        .route(
            "/{*unknown}",
            get(async || Failure::new(StatusCode::NOT_FOUND, "there is no such page")),
        )
}

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    visit: Visit,
    it: Overview,
    charts: [Chart; 3],
    dead: u64,
}

async fn overview(State(app): Shared, Extension(visit): Visitor) -> Answer {
    let it = app.operator.overview(None).await?;
    let dead =
        it.followers.iter().map(|it| it.dead).chain(it.groups.iter().map(|it| it.dead)).sum();
    Ok(render(OverviewPage { visit, charts: Chart::all(&app.history.look(&it)), dead, it }))
}

#[derive(Template)]
#[template(path = "entries.html")]
struct EntriesPage {
    visit: Visit,
    params: Params,
    page: Page,
}

async fn entries(app: Shared, visit: Visitor, params: Params) -> Answer {
    if let Some(id) = params.get("id") {
        return story(app, visit, id.trim()).await;
    }
    let page = app.operator.list(&params.query()?).await?;
    Ok(render(EntriesPage { visit: visit.0, params, page }))
}

#[derive(Template)]
#[template(path = "story.html")]
struct StoryPage {
    visit: Visit,
    it: Story,
}

async fn story(State(app): Shared, Extension(visit): Visitor, id: &str) -> Answer {
    Ok(render(StoryPage { visit, it: app.story(id).await? }))
}

/// The fields that name whoever keeps a dead entry.
fn holder(kind: Kind, name: &str, transport: &str) -> Params {
    match kind {
        Kind::Relay => Params::of(&[("relay", name)]),
        _ => Params::of(&[("group", name), ("transport", transport)]),
    }
}

#[derive(Template)]
#[template(path = "causes.html")]
struct CausesPage {
    visit: Visit,
    params: Params,
    holders: Vec<(Params, Causes)>,
    outages: Vec<Finding>,
}

async fn causes(State(app): Shared, Extension(visit): Visitor, params: Params) -> Answer {
    let operator = &app.operator;
    let (followers, (groups, outages)) =
        tokio::join!(operator.followers(), operator.broker_groups());
    let followers =
        followers?.into_iter().map(|it| (holder(it.kind, &it.name, "postgres"), it.dead));
    let groups =
        groups.into_iter().map(|it| (holder(Kind::Group, &it.name, it.transport), it.dead));
    let holders =
        followers.chain(groups).filter(|(_, dead)| *dead > 0).map(|(fields, _)| async move {
            let causes = operator.causes(&fields.holder()?).await?;
            Ok::<_, Failure>((fields, causes))
        });
    Ok(render(CausesPage { visit, params, holders: try_join_all(holders).await?, outages }))
}

#[derive(Template)]
#[template(path = "letters.html")]
struct LettersPage {
    visit: Visit,
    params: Params,
    holder: Params,
    letters: Vec<Dead>,
    limit: usize,
}

async fn letters(State(app): Shared, Extension(visit): Visitor, params: Params) -> Answer {
    let letters = app.operator.dead(&params.holder()?, &params.dead_filter()?).await?;
    let limit = params.parse("limit")?.unwrap_or(50);
    Ok(render(LettersPage { visit, holder: params.only(&HOLDER), params, letters, limit }))
}

#[derive(Template)]
#[template(path = "letter.html")]
struct LetterPage {
    visit: Visit,
    holder: Params,
    it: Dead,
}

async fn letter(State(app): Shared, Extension(visit): Visitor, params: Params) -> Answer {
    Ok(render(LetterPage {
        visit,
        holder: params.only(&HOLDER),
        it: app.dead_letter(&params).await?,
    }))
}

async fn decide(
    State(app): Shared,
    Extension(visit): Visitor,
    Path(verdict): Path<String>,
    params: Params,
) -> Answer {
    let count = app.decide(&visit, &verdict, &params).await?;
    let done = Params::of(&[("done", &verdict)]).with("count", count);
    Ok(Redirect::to(&visit.link("dead", &done)).into_response())
}

#[derive(Template)]
#[template(path = "projections.html")]
struct ProjectionsPage {
    visit: Visit,
    projections: Vec<ProjectionView>,
}

async fn projections(State(app): Shared, Extension(visit): Visitor) -> Answer {
    Ok(render(ProjectionsPage { visit, projections: app.operator.projections().await? }))
}

async fn command(
    State(app): Shared,
    Extension(visit): Visitor,
    Path((name, command)): Path<(String, String)>,
    params: Params,
) -> Answer {
    app.command(&visit, name, &command, &params).await?;
    Ok(Redirect::to(&format!("{}/projections", visit.base)).into_response())
}

/// For a bulk action, so that it leaves what dies after its page was shown.
fn now() -> sendoff_operations::Time {
    sendoff_operations::Time(std::time::SystemTime::now())
}
