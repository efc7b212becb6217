//! The grants in the manual are enough for each role, and no more.

use std::time::{Duration, SystemTime};

use sendoff::{
    Consumer, Entry, Message, Outbox, Relay, Tx,
    postgres::{Inbox, Postgres, Sqlx},
};
use sendoff_tests::{Recorder, Running, Step, World, servers, steps, until};
use sqlx::{AssertSqlSafe, PgPool};

const MANUAL: &str = include_str!("../../../docs/postgres.md");

#[tokio::test]
async fn each_role_can_do_its_work_and_not_the_others() {
    let world = World::open(&World::new_name()).await;
    let name = &world.name;
    for role in ["owner", "writer", "relay", "consumer", "operator"] {
        world.execute(&format!("CREATE ROLE {name}_{role} LOGIN PASSWORD 'secret'")).await;
    }
    world.execute(&format!("CREATE SCHEMA {name} AUTHORIZATION {name}_owner")).await;
    let login = async |role: &str| {
        let url = format!(
            "postgres://{name}_{role}:secret@{}",
            servers().postgres.rsplit('@').next().unwrap()
        );
        (
            Postgres::builder(&url).schema(name).connect().await.unwrap(),
            PgPool::connect(&url).await.unwrap(),
        )
    };
    let run = async |pool: &PgPool, sql: &str| {
        sqlx::raw_sql(AssertSqlSafe(sql.replace("sendoff", name))).execute(pool).await.map(drop)
    };
    let (owner, pool) = login("owner").await;
    owner.migrate().await.unwrap();
    let grants = MANUAL.split("## Roles").nth(1).unwrap().split("```").nth(1).unwrap();
    run(&pool, grants.trim_start_matches("sql")).await.unwrap();

    let ((writer, writes), (relay, _)) = (login("writer").await, login("relay").await);
    let ((consumer, consumes), (_, operates)) = (login("consumer").await, login("operator").await);
    async fn handle(_: Message<Step>, _: Tx<'_, Sqlx>) -> Result<(), sqlx::Error> {
        Ok(())
    }
    let nats = world.nats().await;
    let group =
        Consumer::builder("group", &nats, Inbox::new(&consumer, consumes.clone())).on_tx(handle);
    let _group = Running::consumer(group).await;
    let broker = Recorder::default();
    broker.answer(|entry| match entry.id() {
        "bad" | "worse" => Err(sendoff::adapter::PublishError::Invalid("no".into())),
        _ => Ok(()),
    });
    let _to_nats =
        Running::relay(Relay::builder(&relay, &nats).name("nats").journal_only("t")).await;
    let relay = Running::relay(Relay::builder(&relay, &broker).max_attempts(1)).await;

    let (outbox, mut tx) = (Outbox::new(&writer), writes.begin().await.unwrap());
    let after = |millis| {
        Entry::raw("t", "{}").deliver_at(SystemTime::now() + Duration::from_millis(millis))
    };
    outbox.emit_all(&mut tx, &steps(2, 1)).await.unwrap();
    outbox.emit_entry(&mut tx, after(200).build().unwrap()).await.unwrap();
    let token = outbox.emit_entry(&mut tx, after(60_000).build().unwrap()).await.unwrap();
    assert!(outbox.cancel(&mut tx, &token).await.unwrap());
    tx.commit().await.unwrap();
    run(
        &writes,
        "SELECT sendoff.emit('t', '{}', id => 'bad'), sendoff.emit('t', '{}', id => 'worse')",
    )
    .await
    .unwrap();
    relay.reach([0, 3, 2]).await;
    let done = "SELECT count(*) FROM inbox";
    until("both steps are handled", async || world.value::<i64>(done).await == 2).await;

    broker.answer(|_| Ok(()));
    let decide = "SELECT sendoff.retry('bad'), sendoff.discard('worse'), sendoff.status('default'), \
                  sendoff.request_rebuild('none'), sendoff.cancel('none'), count(*) FROM sendoff.outbox";
    run(&operates, decide).await.unwrap();
    relay.reach([0, 5, 0]).await;

    for (pool, forbidden) in [
        (&writes, "SELECT payload FROM sendoff.entries"),
        (&writes, "SELECT payload FROM sendoff.scheduled"),
        (&writes, "DELETE FROM sendoff.entries"),
        (&consumes, "SELECT payload FROM sendoff.entries"),
        (&operates, "SELECT sendoff.emit('t', '{}')"),
        (&operates, "DELETE FROM sendoff.entries"),
        (&operates, "DROP TABLE sendoff.held"),
    ] {
        let error = run(pool, forbidden).await.unwrap_err();
        assert_eq!(error.as_database_error().unwrap().code().unwrap(), "42501", "{forbidden}");
    }
}
