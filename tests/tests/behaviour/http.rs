//! The HTTP layer, and the example service that uses it.

use std::process::Stdio;

use axum::http::Request;
use sendoff::{Entry, Principal, PrincipalLayer};
use sendoff_tests::{World, eventually, servers};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Command,
};
use tower::{ServiceBuilder, ServiceExt};

#[tokio::test]
async fn an_entry_carries_its_requests_ids_and_a_bad_id_is_replaced() {
    let trace = "00-7c0e5a1d93b24f68a1d2c3e4f5061728-5d2e8f1a6b3c4790-01";
    let service = ServiceBuilder::new()
        .layer(PrincipalLayer::new(|request| request.extensions.get::<Principal>().cloned()))
        .service_fn(|_| std::future::ready(Entry::raw("t", "{}").build()));
    let known = Request::builder()
        .extension(Principal::new("ann").unwrap())
        .header("x-request-id", "req-1")
        .header("x-correlation-id", "flow-1")
        .header("traceparent", trace);
    let entry = service.clone().oneshot(known.body(()).unwrap()).await.unwrap();
    let ids = entry.observability();
    assert_eq!(
        [entry.principal().subject_id(), ids.request_id(), ids.correlation_id(), ids.traceparent()],
        ["ann", "req-1", "flow-1", trace].map(Some)
    );

    let odd = Request::builder().header("x-request-id", "a b").header("x-correlation-id", "<>");
    let entry = service.oneshot(odd.header("traceparent", "x").body(()).unwrap()).await.unwrap();
    let ids = entry.observability();
    assert!(entry.principal().is_anonymous() && ids.request_id().unwrap().len() == 36);
    assert_eq!((ids.correlation_id(), ids.traceparent()), (None, None));
}

#[tokio::test]
async fn the_example_service_handles_an_order_and_stops_on_sigterm() {
    let (world, name) = (World::new().await, World::new_name());
    world.execute(&format!("CREATE DATABASE {name}")).await;
    let mut service = Command::new(env!("CARGO_BIN_EXE_axum_service"))
        .env("DATABASE_URL", format!("{}/{name}", servers().postgres.rsplit_once('/').unwrap().0))
        .env("ADDRESS", "127.0.0.1:0")
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let line =
        BufReader::new(service.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let ask = async |request: &str, body: &str| {
        let mut socket =
            TcpStream::connect(line.trim_start_matches("listening on ")).await.unwrap();
        let headers = "x-user: ann\r\nx-request-id: req-1\r\ncontent-type: application/json";
        let request = format!(
            "{request} HTTP/1.0\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response.contains(" 200 OK").then(|| response.rsplit("\r\n").next().unwrap().to_owned())
    };

    assert_eq!(ask("GET /healthz", "").await.unwrap(), "alive");
    eventually("it is ready", async || ask("GET /readyz", "").await).await;
    assert_eq!(ask("POST /orders", r#"{"item":"lamp"}"#).await.unwrap(), "1");
    let reserved = async || ask("GET /reservations", "").await.filter(|it| it != "[]");
    assert_eq!(eventually("it is reserved", reserved).await, r#"[[1,"lamp","ann","req-1"]]"#);

    let id = service.id().unwrap().to_string();
    assert!(Command::new("kill").args(["-s", "TERM", &id]).status().await.unwrap().success());
    assert!(service.wait().await.unwrap().success());
}
