//! What a relay answers over HTTP.

use std::net::SocketAddr;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use opentelemetry::{KeyValue, global};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use sendoff::RelayHandle;
use tokio::net::TcpListener;

use crate::Outcome;

pub(crate) async fn listen(address: SocketAddr) -> Outcome<TcpListener> {
    let taken =
        |error| format!("cannot listen on {address}: {error}; choose another address or port");
    Ok(TcpListener::bind(address).await.map_err(taken)?)
}

/// Reports each check's condition as a gauge, from 0 for healthy to 2 for unhealthy.
pub(crate) fn measure_health(relay: RelayHandle) {
    let meter = global::meter("sendoff");
    let gauge = meter.u64_observable_gauge("outbox_health");
    let gauge = gauge.with_description("A check's condition: 0 healthy, 1 degraded, 2 unhealthy");
    let observe = gauge.with_callback(move |gauge| {
        for check in relay.health().checks() {
            gauge.observe(check.condition as u64, &[KeyValue::new("check", check.name)]);
        }
    });
    observe.build();
}

pub(crate) fn router(relay: RelayHandle, registry: Registry) -> Router {
    let ready = async move || {
        let health = relay.health();
        let status =
            if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, format!("{health}\n"))
    };
    let metrics = async move || {
        let mut families = registry.gather();
        // The exporter appends this to every counter, also to one that has it.
        families.iter_mut().for_each(|it| it.set_name(it.name().replace("_total_total", "_total")));
        let text = TextEncoder::new().encode_to_string(&families);
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
}
