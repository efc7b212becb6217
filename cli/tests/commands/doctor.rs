use sendoff::Entry;
use sendoff_tests::{Proxy, RedisNode, Transport, World, servers, steps, until};
use serde_json::Value;

use crate::harness::{Billing, Cli, run};

/// Each finding that is not fine, as its check and severity.
async fn troubles(command: &mut tokio::process::Command) -> (i32, Vec<String>) {
    let output = command.arg("--json").output().await.unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let troubles = findings.iter().filter(|it| it["severity"] != "ok").map(|it| {
        assert!(it["remedy"].as_str().unwrap().len() > 10, "{it}");
        format!("{} {}", it["check"].as_str().unwrap(), it["severity"].as_str().unwrap())
    });
    (output.status.code().unwrap(), troubles.collect())
}

#[tokio::test]
async fn each_finding_has_its_remedy() {
    let world = World::open(&World::new_name()).await;
    let (cli, name) = (Cli(&world, Transport::RabbitMq), &world.name);
    cli.expect("doctor", 3, "→ run `sendoff migrate run").await;
    cli.expect("migrate status --check", 3, "version 0 of 1: pending").await;
    cli.expect("migrate run --dry-run", 0, "would apply 1 migration").await;
    cli.expect("migrate run", 0, "applied 1").await;
    assert_eq!(cli.json("migrate status").await["is_usable"], true);
    assert_eq!(troubles(&mut cli.command("doctor")).await, (0, vec![]));

    let open = world.client().await;
    open.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    cli.expect("doctor --long-transaction 0s", 0, "pg_terminate_backend").await;
    drop(open);

    let redis = RedisNode::start("redis-server", "maxmemory-policy allkeys-lru").await;
    let (_, output) =
        run(cli.command("doctor").env("REDIS_URL", format!("redis://127.0.0.1:{}", redis.port)))
            .await;
    assert!(
        output.contains("maxmemory-policy noeviction") && output.contains("appendonly yes"),
        "{output}"
    );

    world.execute(&format!("CREATE ROLE {name} LOGIN PASSWORD 'hunter2'")).await;
    let stranger =
        format!("postgres://{name}:hunter2@{}", servers().postgres.rsplit('@').next().unwrap());
    let as_stranger = async || troubles(cli.command("doctor").env("DATABASE_URL", &stranger)).await;
    assert_eq!(as_stranger().await, (3, vec!["rights problem".to_owned()]));
    world.execute(&format!("GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO {name}")).await;
    assert_eq!(as_stranger().await, (0, vec!["rights warning".to_owned()]));

    for (variable, url, check) in [
        ("DATABASE_URL", &servers().postgres, "postgres"),
        ("AMQP_URL", &servers().rabbitmq, "rabbitmq"),
        ("NATS_URL", &servers().nats, "nats"),
        ("REDIS_URL", &servers().redis, "claims"),
    ] {
        let closed = Proxy::to(url).await;
        closed.refuse();
        assert_eq!(
            troubles(cli.command("doctor").env(variable, &closed.url)).await,
            (3, vec![format!("{check} problem")])
        );
    }

    let (billing, _relay) =
        (Billing::start(&world, Transport::RabbitMq).await, world.feed(Transport::RabbitMq).await);
    world.commit(&steps(1, 1)).await;
    world.commit_entries(&[Entry::raw("unbound", "{}").build().unwrap()]).await;
    billing.running.dead_letters(1).await;
    let has_both = async || {
        troubles(&mut cli.command("doctor")).await.1 == ["bindings problem", "dead_letters problem"]
    };
    until("it finds the topic and the dead letter", has_both).await;
    billing.running.stop().await;
    world
        .channel()
        .await
        .queue_delete(world.queue("billing").into(), Default::default())
        .await
        .unwrap();
    cli.expect("doctor", 3, "group billing has lost its queue").await;
}
