//! `status`, `show`, `list` and `tail`.

use std::time::{Duration, SystemTime};

use sendoff::{Entry, Observability, Principal, adapter::PublishError};
use sendoff_tests::{
    Proxy, Recorder, Running, Transport, World, models, on_each_transport, step, steps, until,
};
use serde_json::json;

use crate::harness::{Billing, Cli, Served, each, line_with, run};

on_each_transport!(status_and_show_find_a_groups_dead_letter);

fn entry(id: &str, topic: &str, key: &str) -> Entry {
    Entry::builder(&step(key, 0)).id(id).topic(topic).build().unwrap()
}

/// Refuses the ids that begin with `bad`, and the topic `nowhere`.
pub(crate) fn picky() -> Recorder {
    let broker = Recorder::default();
    broker.answer(|entry| match entry.topic() {
        "nowhere" => Err(PublishError::Unroutable),
        _ if entry.id().starts_with("bad") => {
            Err(PublishError::Invalid(format!("{} is too large", entry.id())))
        }
        _ => Ok(()),
    });
    broker
}

#[tokio::test]
async fn status_counts_each_state_and_show_says_what_each_entry_waits_for() {
    let world = World::new().await;
    let cli = Cli(&world, Transport::Postgres);
    cli.expect("status --check", 0, "nothing needs attention").await;

    let request =
        Observability::new().request("req-7").unwrap().scope(async { entry("good", "step", "a") });
    let good = Principal::new("ann").unwrap().scope(request).await;
    let later = Entry::raw("step", "{}")
        .id("later")
        .deliver_at(SystemTime::now() + Duration::from_secs(7200));
    let others = [
        entry("bad-1", "step", "k"),
        entry("behind/it", "step", "k"),
        entry("lost", "nowhere", "b"),
    ];
    world.commit_entries(&[&[good, later.build().unwrap()][..], &others].concat()).await;
    cli.expect("status --check", 3, "nothing follows the journal").await;
    cli.expect("show good", 0, "no replica is running").await;

    let projection = Running::coordinator(world.coordinator(models::reduced()).await).await;
    let relay = Running::relay(world.relay(&picky()).max_attempts(2)).await;
    tokio::join!(relay.reach([2, 1, 1]), projection.caught_up());
    let status = cli.json("status").await;
    let counts =
        ["pending", "claiming", "published", "dead", "scheduled"].map(|it| &status["outbox"][it]);
    assert_eq!(json!(counts), json!([2, 0, 1, 1, 1]));
    assert!(status["outbox"]["oldest_pending_seconds"].as_f64() > Some(0.0));
    assert_eq!(
        (each(&status["waiting_topics"], "topic"), each(&status["followers"], "name")),
        (vec!["nowhere"], vec!["default", "digests"])
    );
    assert!(each(&status["followers"], "owner")[0].ends_with(&format!(":{}", std::process::id())));
    cli.expect("status", 0, "relay default has 1 dead entry").await;
    cli.expect("status --check", 3, "the topic nowhere began to wait").await;
    cli.expect("status --relay other", 1, "There are: default").await;

    let story = cli.expect("show good", 0, "confirmed by the broker").await;
    assert!(
        ["ann", "req-7", "applied", r#"{"key":"a","n":0}"#].iter().all(|it| story.contains(it)),
        "{story}"
    );
    cli.expect("show bad-1", 0, "given up after 2 attempts").await;
    cli.expect("show behind/it", 0, "waits behind bad-1, which has the same key and is dead").await;
    cli.expect("show lost", 0, "waits with its topic").await;
    cli.expect("show later", 0, "due in 1h 59m").await;
    cli.expect("show other", 1, "never committed, or has been pruned or erased").await;
    assert_eq!(each(&cli.json("list --state scheduled").await["entries"], "id"), ["later"]);
    assert_eq!(cli.json("show bad-1").await["deliveries"][0]["last_error"], "bad-1 is too large");
}

async fn status_and_show_find_a_groups_dead_letter(transport: Transport) {
    let world = World::new().await;
    let (cli, billing) = (Cli(&world, transport), Billing::start(&world, transport).await);
    let _relay = world.feed(transport).await;
    world.commit_entries(&[entry("first", "step", "a")]).await;
    billing.running.dead_letters(1).await;
    until("it shows", async || {
        run(&mut cli.command("show first")).await.1.contains("card 0 has expired")
    })
    .await;
    cli.expect("status --check", 3, "group billing has 1 dead letter").await;

    billing.running.stop().await;
    world.commit(&steps(3, 1)).await;
    let _cuts = Running::coordinator(world.coordinator(models::reduced()).await).await;
    let is_shown = async || {
        let group = &cli.json("group list").await[0];
        json!([group["name"], group["queued"], group["dead"], group["running"], group["topics"]])
            == json!(["billing", 3, 1, false, ["step"]])
    };
    until("its queue shows", is_shown).await;
}

#[tokio::test]
async fn status_refreshes_and_outlasts_a_broker_that_is_down() {
    let world = World::new().await;
    let closed = Proxy::to(Transport::RabbitMq.url()).await;
    closed.refuse();
    let mut watch = Served::start(
        Cli(&world, Transport::Postgres)
            .command("status --watch --json")
            .env("AMQP_URL", &closed.url),
    );
    assert_eq!(each(&watch.json().await["findings"], "check"), ["rabbitmq"]);
    world.commit(&steps(2, 1)).await;
    line_with(&mut watch.out, r#""pending":2"#).await;
}

#[tokio::test]
async fn each_list_agrees_with_the_view_before_and_after_the_journal_is_indexed() {
    let world = World::new().await;
    let emit = |from, to| {
        format!(
            "SELECT count(emit('step', '{{}}', 'k' || n % 700, id => CASE WHEN n % 900 = 1 THEN 'bad' END || n,
                               topic => CASE WHEN n % 1100 = 7 THEN 'nowhere' ELSE 'a.' || n % 3 END,
                               tenant_id => 't' || n / 1500, subject_id => 's' || n % 1300,
                               created_at => timestamptz '2020-01-01Z' + n * interval '1 minute'))
             FROM generate_series({from}, {to}) n"
        )
    };
    world.execute(&emit(1, 4200)).await;
    let relay = Running::relay(world.relay(&picky()).max_attempts(1).retention(None)).await;
    let settled = "SELECT count(*) FROM outbox WHERE state IN ('dead', 'claiming') OR state = 'pending' AND position > (SELECT position FROM relays)";
    until("it is done", async || {
        relay.handle.status().await.unwrap().dead == 5 && world.value::<i64>(settled).await == 5
    })
    .await;
    relay.stop().await;
    world.execute(&emit(4201, 4400)).await;
    world.execute("SELECT cut()").await;
    world.execute(&emit(4401, 4450)).await;
    world
        .execute(
            "CREATE TABLE expected AS SELECT o.*, e.seq FROM outbox o JOIN entries e USING (id)",
        )
        .await;

    let cli = Cli(&world, Transport::Postgres);
    for is_indexed in [false, true] {
        world
            .execute(if is_indexed { "SELECT keep_up(), keep_up()" } else { "DELETE FROM blocks" })
            .await;
        assert_eq!(
            world.value::<i64>("SELECT count(*) FROM blocks").await,
            if is_indexed { 4 } else { 0 }
        );
        let counts = cli.json("status").await;
        for state in ["pending", "published", "dead"] {
            let count: i64 = world
                .value(&format!("SELECT count(*) FROM expected WHERE state = '{state}'"))
                .await;
            assert_eq!(counts["outbox"][state], count, "{state}");
        }
        for (flags, condition) in [
            ("--state dead", "state = 'dead'"),
            ("--state pending", "state = 'pending'"),
            ("--state claiming", "false"),
            ("--key k1", "aggregate_id = 'k1'"),
            ("--key k1 --state pending", "aggregate_id = 'k1' AND state = 'pending'"),
            ("--key k7 --state published", "aggregate_id = 'k7' AND state = 'published'"),
            ("--topic nowhere --state pending", "topic = 'nowhere'"),
            ("--topic a.* --subject s7", "topic LIKE 'a.%' AND principal ->> 'subjectId' = 's7'"),
            ("--tenant t1 --topic a.2", "topic = 'a.2' AND principal ->> 'tenantId' = 't1'"),
            (
                "--since 2020-01-02 --until 2020-01-02T10:00Z",
                "created_at >= '2020-01-02Z' AND created_at < '2020-01-02 10:00Z'",
            ),
            ("--key none", "false"),
        ] {
            let (mut listed, mut cursor) = (Vec::new(), String::new());
            loop {
                let page = cli.json(&format!("list -n 170 {flags}{cursor}")).await;
                listed.extend(each(&page["entries"], "id").into_iter().map(String::from));
                let Some(next) = page["next"].as_u64() else { break };
                cursor = format!(" --cursor {next}");
            }
            let expected: Vec<String> = world
                .column(&format!("SELECT id FROM expected WHERE {condition} ORDER BY seq DESC"))
                .await;
            assert_eq!(listed, expected, "{flags}");
        }
    }
    cli.expect("list --since yesterday", 2, "an age such as 15m").await;
    cli.expect("list -n 0", 1, "1 to 1,000").await;
}

#[tokio::test]
async fn tail_misses_no_late_commit() {
    let world = World::new().await;
    world.commit_entries(&[entry("before", "step", "a")]).await;
    let mut tail =
        Served::start(&mut Cli(&world, Transport::Postgres).command("tail --json --key a"));
    line_with(&mut tail.log, "following from position 1").await;
    let slow = world.client().await;
    slow.batch_execute("BEGIN; SELECT emit('step', '{}', 'a', id => 'slow')").await.unwrap();
    world.commit_entries(&[entry("other", "step", "b"), entry("quick", "step", "a")]).await;
    assert_eq!(tail.json().await["id"], "quick");
    slow.batch_execute("COMMIT").await.unwrap();
    assert_eq!(tail.json().await["id"], "slow");
}

#[tokio::test]
async fn stored_text_cannot_drive_the_terminal() {
    let (world, odd) = (World::new().await, "\u{1b}]0;x\u{7}\u{9b}2J\u{202e}\r");
    let entry =
        Entry::binary("step", "text/plain", odd).id("odd").key("a\u{202e}b").metadata("note", odd);
    world.commit_entries(&[entry.build().unwrap()]).await;
    let cli = Cli(&world, Transport::Postgres);
    for command in ["show odd", "show odd --json", "list", &format!("show {odd}")] {
        let (_, output) = run(&mut cli.command(command)).await;
        assert!(
            output.len() > 50 && !output.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}', '\r']),
            "{output:?}"
        );
    }
    assert_eq!(cli.json("show odd").await["entry"]["payload"]["text"], odd);
}
