//! Databases as their administrators set them up, and treat them.

use std::time::{Duration, SystemTime};

use sendoff::{
    Consumer, Entry, Message, Tx,
    operations::{Operator, Query},
    postgres::{Sqlx, TokioPostgres},
    projection::Coordinator,
};
use sendoff_tests::{
    Handled, Recorder, Running, Step, World, assert_all_arrived_in_key_order,
    models::{digests, fold, reduced, upsert_all},
    servers, step, steps, until,
};

async fn new_database(options: &str, settings: &[&str]) -> World {
    let (admin, name) = (World::open("public").await, World::new_name());
    admin.execute(&format!("CREATE DATABASE {name} TEMPLATE template0 {options}")).await;
    for setting in settings {
        admin.execute(&format!("ALTER DATABASE {name} SET {setting}")).await;
    }
    let server = servers().postgres.strip_suffix("postgres").unwrap();
    World::open_at(&format!("{server}{name}"), &name).await
}

#[tokio::test]
async fn everything_works_under_strict_settings_and_an_odd_locale() {
    let settings = [
        "default_transaction_isolation = serializable",
        "statement_timeout = '20s'",
        "lock_timeout = '10s'",
        "idle_in_transaction_session_timeout = '10s'",
        "search_path = ''",
        "standard_conforming_strings = off",
        "array_nulls = off",
        "bytea_output = escape",
        "DateStyle = 'German, DMY'",
        "IntervalStyle = sql_standard",
        "TimeZone = 'Pacific/Chatham'",
        "extra_float_digits = -15",
        "synchronous_commit = off",
        "plan_cache_mode = force_custom_plan",
        "enable_indexscan = off",
        "work_mem = '64kB'",
        "plpgsql.variable_conflict = use_column",
        "quote_all_identifiers = on",
        "transform_null_equals = on",
    ];
    let world = new_database("LOCALE_PROVIDER icu ICU_LOCALE 'tr-TR'", &settings).await;
    world.store.migrate().await.unwrap();
    let (broker, handled) = (Recorder::default(), Handled::default());
    let relay = Running::relay(world.relay(&broker).max_attempts(2)).await;
    broker.answer(|entry| match entry.event_type() {
        "bad" => Err(sendoff::adapter::PublishError::Invalid("İ \\ 'ı' \"😀\"".into())),
        _ => Ok(()),
    });
    let log = handled.clone();
    let flaky = async |log: Handled, msg: Message<Step>, _: Tx<'_, Sqlx>| {
        anyhow::ensure!(msg.entry.attempt() > 1, "not yet");
        Ok(_ = log.note(msg.event))
    };
    let group = Consumer::builder("Ii", &world.store, world.inbox().await);
    let group = group.retries(0).redeliveries([Duration::from_millis(10)]).breaker(None);
    let _group = Running::consumer(group.on_tx(sendoff::with_state(log, flaky))).await;
    let projection = digests::<TokioPostgres>().on_batch(upsert_all);
    projection.migrate(&world.store, &world.deadpool()).await.unwrap();
    let projection = Coordinator::builder(&world.store, world.deadpool(), projection);
    let projection = Running::coordinator(projection).await;

    let keys = ["İ", "ı", "I", "i", "NULL", "a\\b'c"];
    let mut written = Vec::from_iter((0..10).flat_map(|n| keys.map(|key| step(key, n))));
    world.commit(&written).await;
    world.execute(r#"SELECT emit('step', '{"key":"sql","n":0}', 'sql', id => 'Ii')"#).await;
    let soon = SystemTime::now() + Duration::from_millis(500);
    let later =
        [Entry::builder(&step("later", 0)).deliver_at(soon), Entry::raw("bad", "{}").id("bad")];
    world.commit_entries(&later.map(|it| it.build().unwrap())).await;
    written.extend([step("sql", 0), step("later", 0)]);

    relay.reach([0, 62, 1]).await;
    assert_all_arrived_in_key_order(&written, &broker.steps());
    handled.reach(62).await;
    projection.handle.rebuild().await.unwrap().finished().await.unwrap();
    projection.caught_up().await;
    assert_eq!(world.model().await, fold(&written));
    assert_eq!(relay.handle.dead(1).await.unwrap()[0].error, "İ \\ 'ı' \"😀\"");

    let operator = Operator::new(&world.store);
    assert_eq!(operator.overview(None).await.unwrap().outbox.dead, 1);
    assert_eq!(operator.story("Ii").await.unwrap().entry.key.as_deref(), Some("sql"));
    assert!(!operator.list(&Query::default()).await.unwrap().entries.is_empty());
}

#[tokio::test]
async fn a_call_that_waited_for_a_lock_sees_what_committed_meanwhile_at_any_default_isolation() {
    let world = new_database("", &["default_transaction_isolation = 'repeatable read'"]).await;
    world.store.migrate().await.unwrap();
    let (pool, pruner) = (world.pool().await, world.client().await);
    reduced().migrate(&world.store, &pool).await.unwrap();
    let prune = "BEGIN; SELECT lock_retention(); INSERT INTO pruned VALUES ('step', 5, 5)";
    pruner.batch_execute(prune).await.unwrap();
    let commit = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' \
                       AND datname = current_database()";
        until("it waits for the lock", async || world.value::<i64>(waiting).await > 0).await;
        pruner.batch_execute("COMMIT").await.unwrap();
    };
    let (built, ()) =
        tokio::join!(Coordinator::builder(&world.store, pool, reduced()).build(), commit);
    assert!(built.unwrap_err().to_string().contains("pruned"));
    assert_eq!(world.value::<i64>("SELECT count(*) FROM projections").await, 0);
}

#[tokio::test]
async fn a_database_that_cannot_hold_all_text_is_refused() {
    let error = new_database("ENCODING LATIN1", &[]).await.store.migrate().await.unwrap_err();
    assert!(error.to_string().contains("encoding is LATIN1, and sendoff needs UTF8"), "{error}");
}

#[tokio::test]
async fn ending_sessions_and_rewriting_tables_in_mid_flow_lose_nothing() {
    let (world, broker, written) =
        (new_database("", &[]).await, Recorder::default(), steps(10, 60));
    world.store.migrate().await.unwrap();
    let relay = Running::relay(world.relay(&broker).max_attempts(1).batch_size(10)).await;
    let chores = [
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
         WHERE datname = current_database() AND application_name = 'sendoff'",
        "VACUUM FULL entries, cuts, progress, followers, held",
        "REINDEX TABLE CONCURRENTLY entries",
    ];
    for (steps, chore) in written.chunks(50).zip(chores.iter().cycle()) {
        world.commit(steps).await;
        world.execute(chore).await;
    }
    relay.reach([0, 600, 0]).await;
    assert_all_arrived_in_key_order(&written, &broker.steps());
}
