//! What `sendoff relay` reports, and the alert rules that read it.

use std::sync::{Arc, Mutex};

use axum::{body::Bytes, extract::Path, routing::post};
use sendoff_tests::{Proxy, Transport, World, eventually, steps, until};
use serde_json::Value;
use tokio::{net::TcpListener, process::Command};

use crate::harness::{Cli, Served, http, line_with, run};

const RULES: &str = include_str!("../../../monitoring/alerts.yml");

#[tokio::test]
async fn a_relay_stays_ready_through_an_outage_and_exports_metrics_and_traces() {
    let (world, exported) = (World::new().await, Arc::new(Mutex::new(Vec::new())));
    let (noted, collector) = (exported.clone(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let collect = async move |Path(signal): Path<String>, body: Bytes| {
        noted.lock().unwrap().push((signal, body))
    };
    tokio::spawn(
        axum::serve(collector, axum::Router::new().route("/v1/{signal}", post(collect)))
            .into_future(),
    );

    world.declare("group").await;
    let (cli, broker) =
        (Cli(&world, Transport::Postgres), Proxy::to(Transport::RabbitMq.url()).await);
    let mut command = cli.command("relay --listen 127.0.0.1:0 --log-format json");
    let mut relay = Served::start(
        command.env("AMQP_URL", &broker.url).env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint),
    );
    let line: Value = serde_json::from_str(&line_with(&mut relay.log, "serving").await).unwrap();
    let get = async |path: &str| {
        let response = http()
            .get(format!("http://{}/{path}", line["address"].as_str().unwrap()))
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    world.execute("SELECT emit('step', '{}', traceparent => '00-41414141414141414141414141414141-5d2e8f1a6b3c4790-01')").await;
    let has_sent = async || {
        Some(get("metrics").await.1).filter(|it| {
            it.contains("outbox_relayed_total{") && it.contains("outbox_dead_entries{")
        })
    };
    let metrics = eventually("it is measured", has_sent).await;
    assert!(
        metrics
            .contains("messaging_client_sent_messages_total{messaging_destination_name=\"step\""),
        "{metrics}"
    );
    let expressions = RULES
        .lines()
        .filter(|line| line.contains("expr:"))
        .flat_map(|it| it.split(|it: char| !it.is_alphanumeric() && it != '_'));
    for name in expressions.filter(|name| {
        name.starts_with("outbox_")
            && !name.contains("consumer")
            && !name.starts_with("outbox_relay_")
    }) {
        assert!(metrics.contains(&format!("\n{name}{{")), "{name} is not in {metrics}");
    }

    broker.refuse();
    world.commit(&steps(3, 1)).await;
    until("it is degraded", async || get("readyz").await.1.contains("outbox_relay_publish")).await;
    assert_eq!((get("readyz").await.0, get("livez").await.0), (200, 200));
    assert!(
        get("metrics")
            .await
            .1
            .lines()
            .any(|it| it.starts_with("outbox_health{check=\"outbox_relay_publish\"")
                && it.ends_with(" 1"))
    );

    relay.process.signal("TERM").await;
    assert!(eventually("it exits", async || relay.process.ended()).await.success());
    let exported = exported.lock().unwrap().clone();
    let holds = |signal, part| {
        exported
            .iter()
            .any(|(it, body)| it == signal && String::from_utf8_lossy(body).contains(part))
    };
    assert!(
        holds("traces", "send step")
            && holds("traces", "AAAAAAAAAAAAAAAA")
            && holds("metrics", "sendoff-relay")
    );

    let mut grpc = cli.command("relay");
    let (code, output) = run(grpc
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"))
    .await;
    assert!(code == 1 && output.contains("http/protobuf"), "{output}");
}

#[tokio::test]
async fn the_alert_rules_pass_promtool_and_each_has_a_section_in_the_runbook() {
    for arguments in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]] {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring");
        let (code, output) =
            run(Command::new("promtool").args(arguments).current_dir(folder)).await;
        assert!(code == 0 && output.contains("SUCCESS"), "{output}");
    }
    let alerts =
        Vec::from_iter(RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")));
    let sections =
        include_str!("../../../docs/runbook.md").lines().filter_map(|it| it.strip_prefix("## "));
    assert_eq!(alerts, Vec::from_iter(sections));
    let tests = include_str!("../../../monitoring/alerts.test.yml");
    assert!(alerts.iter().all(|alert| tests.contains(&format!("alertname=\"{alert}\""))));
}
