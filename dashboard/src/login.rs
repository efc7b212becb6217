use std::sync::Arc;

use askama::Template;
use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
};
use sendoff_outbox::{Error, internal::ensure};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::{
    dashboard::App,
    failure::Failure,
    params::Params,
    view::{Visit, render},
};

const COOKIE: &str = "sendoff_dashboard=";

/// A digest of the secret, which is also the cookie's value.
pub(crate) struct Token(String);

impl Token {
    pub(crate) fn new(secret: &str) -> Result<Self, Error> {
        let rule =
            "the dashboard's token must have at least 16 characters; try `openssl rand -hex 16`";
        ensure(secret.trim().len() >= 16, rule).map(|()| Self(digest(secret)))
    }

    pub(crate) fn is_in(&self, headers: &HeaderMap) -> bool {
        let values = |name| headers.get_all(name).into_iter().filter_map(|it| it.to_str().ok());
        let bearers = values(header::AUTHORIZATION).filter_map(|it| it.split_once(' '));
        let bearers =
            bearers.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| digest(it.1));
        let cookies = values(header::COOKIE).flat_map(|it| it.split(';'));
        let cookies = cookies.filter_map(|it| it.trim().strip_prefix(COOKIE)).map(String::from);
        bearers.chain(cookies).any(|offered| self.is(&offered))
    }

    fn is(&self, digest: &str) -> bool {
        self.0.as_bytes().ct_eq(digest.as_bytes()).into()
    }
}

fn digest(secret: &str) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, secret.trim().as_bytes()).simple().to_string()
}

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage<'a> {
    visit: &'a Visit,
    was_refused: bool,
}

pub(crate) fn page(visit: &Visit, was_refused: bool) -> Response {
    (StatusCode::UNAUTHORIZED, render(LoginPage { visit, was_refused })).into_response()
}

pub(crate) async fn sign_in(
    State(app): State<Arc<App>>,
    Extension(visit): Extension<Visit>,
    headers: HeaderMap,
    params: Params,
) -> Result<Response, Failure> {
    let offered = digest(params.get("token").unwrap_or_default());
    if !app.token.as_ref().is_some_and(|token| token.is(&offered)) {
        tracing::warn!("refused a wrong token");
        return Err(Failure::new(StatusCode::UNAUTHORIZED, "the token is wrong"));
    }
    let is_https =
        headers.get(header::ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https:"));
    let (path, secure) = (visit.home().replace(';', "%3B"), if is_https { "; Secure" } else { "" });
    let cookie = format!("{COOKIE}{offered}; Path={path}; HttpOnly; SameSite=Lax{secure}");
    let is_page =
        |it: &&str| ["/entries", "/dead", "/projections"].iter().any(|page| it.starts_with(page));
    let next = params
        .get("next")
        .filter(is_page)
        .filter(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
    let next = next.map_or_else(|| visit.home(), |page| format!("{}{page}", visit.base));
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to(&next)).into_response())
}
