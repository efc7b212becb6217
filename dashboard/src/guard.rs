//! Decides who may look and act, before any handler runs.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    extract::{ConnectInfo, OriginalUri, Request, State},
    http::{HeaderValue, StatusCode, header, request::Parts, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sendoff_outbox::internal::printable;

use crate::{Access, dashboard::App, failure::Failure, login, view::Visit};

const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

pub(crate) async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let (path, is_action) = (parts.uri.path().to_owned(), !parts.method.is_safe());
    let mut visit = Visit { base: base(&parts), path: path.clone(), operator: None };
    let mut response = match admit(&app, &parts) {
        Ok(operator) => {
            visit.operator = operator;
            parts.extensions.insert(visit.clone());
            next.run(Request::from_parts(parts, body)).await
        }
        Err(refusal) => {
            if is_action {
                tracing::warn!(
                    path = printable(&path),
                    reason = refusal.message,
                    "refused an action"
                );
            }
            refusal.into_response()
        }
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        response = match (path.starts_with("/api/"), failure.status) {
            (true, _) => failure.as_json(),
            (false, StatusCode::UNAUTHORIZED) => login::page(&visit, is_action),
            (false, _) => failure.as_page(&visit),
        };
    }
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The name under which the visitor may act, if any.
fn admit(app: &App, request: &Parts) -> Result<Option<String>, Failure> {
    let forbidden = |message: &str| Err(Failure::new(StatusCode::FORBIDDEN, message));
    let authority = authority(request);
    let host = authority.as_ref().map_or("", Authority::host);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let names = app.hosts.iter().map(String::as_str).chain(["localhost"]);
    if !is_address && !names.into_iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return forbidden(
            "this host name is not allowed; add it with `--allow-host`, or `allow_host`",
        );
    }
    if !request.method.is_safe() && is_cross_site(request, authority.as_ref()) {
        return forbidden("this request comes from another site");
    }
    let path = request.uri.path();
    if path.starts_with("/assets/") || path == "/login" {
        return Ok(None);
    }
    let access = match (&app.token, &app.authorize) {
        (Some(token), _) if token.is_in(&request.headers) => Access::Operator("token".to_owned()),
        (_, Some(authorize)) => authorize(request),
        (Some(_), None) => Access::Denied,
        (None, None) if is_local(request) => Access::ReadOnly,
        (None, None) => {
            return forbidden(
                "without a token or an authorisation hook, only this machine may look, and not through a \
                 proxy; a server of your own must be run with `into_make_service_with_connect_info`",
            );
        }
    };
    match access {
        Access::Operator(name) => Ok(Some(name)),
        Access::ReadOnly if request.method.is_safe() => Ok(None),
        Access::ReadOnly => {
            forbidden("you may only look; acting needs a token, or an operator's access")
        }
        Access::Denied if app.token.is_some() => {
            Err(Failure::new(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer <token>`"))
        }
        Access::Denied => forbidden("you have no access to this dashboard"),
    }
}

fn authority(request: &Parts) -> Option<Authority> {
    let from_header = || request.headers.get(header::HOST)?.as_bytes().try_into().ok();
    request.uri.authority().cloned().or_else(from_header)
}

/// Browsers say where a request comes from. What says nothing is no browser, and has no cookie to abuse.
fn is_cross_site(request: &Parts, authority: Option<&Authority>) -> bool {
    match (request.headers.get("sec-fetch-site"), request.headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, Some(origin)) => {
            let theirs = origin.to_str().ok().and_then(|it| it.split_once("://")).map(|(_, it)| it);
            theirs.is_none() || theirs != authority.map(Authority::as_str)
        }
        (None, None) => false,
    }
}

fn is_local(request: &Parts) -> bool {
    let is_proxied = ["forwarded", "x-forwarded-for", "x-real-ip"]
        .iter()
        .any(|it| request.headers.contains_key(*it));
    let peer = request.extensions.get::<ConnectInfo<SocketAddr>>();
    !is_proxied && peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
}

/// The path that the router is mounted under, without a last slash.
fn base(request: &Parts) -> String {
    let (own, original) = (request.uri.path(), request.extensions.get::<OriginalUri>());
    let whole = original.map_or(own, |uri| uri.path());
    let words = whole.strip_suffix(own).unwrap_or(whole).split(['/', '\\']);
    // With an empty word, a link could begin with `//`, and name another host.
    words.filter(|word| !word.is_empty()).flat_map(|word| ["/", word]).collect()
}
