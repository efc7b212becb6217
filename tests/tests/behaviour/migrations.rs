use futures_util::future::join_all;
use sendoff::Error;
use sendoff_tests::{Recorder, Running, World, servers, step, steps, until};

#[tokio::test]
async fn of_eight_migrators_one_is_killed_and_each_step_is_applied_once() {
    let world = World::open(&World::new_name()).await;
    // This holds the first migrator up in mid-transaction, while the others wait for their turn.
    let obstacle = world.client().await;
    obstacle.batch_execute(&format!("BEGIN; CREATE SCHEMA {}", world.name)).await.unwrap();
    let kill = async {
        let kill = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE query = 'CREATE SCHEMA \"{}\"' AND wait_event_type = 'Lock'",
            world.name
        );
        until("one is killed", async || world.column::<bool>(&kill).await == [true]).await;
        obstacle.batch_execute("ROLLBACK").await.unwrap();
    };
    let migrate = async |_| World::open(&world.name).await.store.migrate().await.ok();
    let (mut applied, ()) = tokio::join!(join_all((0..8).map(migrate)), kill);
    applied.sort();
    assert_eq!(applied, [[None].as_slice(), &[Some(0); 6], &[Some(1)]].concat());
}

#[tokio::test]
async fn an_applications_own_sqlx_migrations_are_left_alone() {
    let (world, folder) = (World::new().await, servers().folder.join(World::new_name()));
    std::fs::create_dir(&folder).unwrap();
    for version in 1..=2 {
        let script = format!("CREATE TABLE orders_{version} ()");
        std::fs::write(folder.join(format!("{version}_orders.sql")), script).unwrap();
        let migrator = sqlx::migrate::Migrator::new(&*folder).await.unwrap();
        migrator.run(&world.pool().await).await.unwrap();
        assert_eq!(world.store.migrate().await.unwrap(), 0);
    }
    assert_eq!(world.value::<i64>("SELECT count(*) FROM _sqlx_migrations, migrations").await, 2);
}

#[tokio::test]
async fn a_missing_or_outdated_schema_says_what_to_run() {
    let world = World::open(&World::new_name()).await;
    let remedy = format!("run `sendoff migrate run --schema \"{}\"`", world.name);
    let (mut client, pool) =
        (world.client().await, sqlx::PgPool::connect(&servers().postgres).await.unwrap());
    let mut errors = vec![
        world
            .outbox
            .emit(&mut client.transaction().await.unwrap(), &step("a", 0))
            .await
            .unwrap_err(),
        world.outbox.emit(&mut pool.begin().await.unwrap(), &step("a", 0)).await.unwrap_err(),
        world.relay(&Recorder::default()).build().await.unwrap_err(),
    ];
    world.store.migrate().await.unwrap();
    world.execute("DELETE FROM migrations").await;
    errors.push(world.relay(&Recorder::default()).build().await.unwrap_err());
    for error in errors {
        assert!(matches!(&error, Error::Schema(text) if text.contains(&remedy)), "{error}");
    }
}

#[tokio::test]
async fn a_newer_schema_is_accepted_unless_it_needs_a_newer_library() {
    let world = World::new().await;
    world.execute("INSERT INTO migrations VALUES (1000, 1)").await;
    assert_eq!(world.store.migrate().await.unwrap(), 0);
    world.execute("INSERT INTO migrations VALUES (1001, 1001)").await;
    assert!(world.store.check_schema().await.unwrap_err().to_string().contains("upgrade sendoff"));
}

#[tokio::test]
async fn outboxes_in_schemas_of_any_name_keep_apart() {
    let suffix = World::new_name();
    for (count, name) in (1..).zip(["Orders-1", "a\"b'c\\d $$ é;", "'@schema@ @by_index@"]) {
        let (world, broker) = (World::open(&format!("{name}{suffix}")).await, Recorder::default());
        world.store.migrate().await.unwrap();
        world.commit(&steps(count, 1)).await;
        Running::relay(world.relay(&broker)).await.reach([0, count as u64, 0]).await;
        assert_eq!(broker.confirmed().len(), count);
    }
}
