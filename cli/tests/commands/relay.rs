//! `migrate` and `relay`.

use sendoff_tests::{Handled, Process, Running, Transport, World, eventually, servers, steps};
use tokio::process::Command;

use crate::harness::{run, sendoff};

#[tokio::test]
async fn migrate_then_relay_until_terminated() {
    let (world, handled) = (World::open(&World::new_name()).await, Handled::default());
    let migrate =
        ["migrate", "run", "--database-url", &servers().postgres, "--schema", &world.name];
    for expected in ["applied 1 migration", "is up to date"] {
        let (code, output) = run(&mut sendoff(&migrate)).await;
        assert!(code == 0 && output.contains(expected), "{output}");
    }

    let _consumer = Running::consumer(world.consumer("group").await.on(handled.handler())).await;
    let mut relay = sendoff(&[
        "relay",
        "--schema",
        &world.name,
        "--exchange",
        &world.name,
        "--retention",
        "7d",
    ]);
    let mut relay = Process::start(
        relay.env("DATABASE_URL", &servers().postgres).env("AMQP_URL", &servers().rabbitmq),
    );
    world.commit(&steps(3, 3)).await;
    handled.reach(9).await;

    relay.signal("TERM").await;
    assert!(eventually("it exits", async || relay.ended()).await.success());
    assert_eq!(world.column::<String>("SELECT DISTINCT state FROM outbox").await, ["published"]);
    assert!(!world.value::<bool>("SELECT leased FROM relays").await);
}

#[tokio::test]
async fn mistakes_are_named_and_passwords_are_not() {
    let (world, (database, broker)) =
        (World::new().await, (&*servers().postgres, &*servers().rabbitmq));
    let wrong_login = format!("amqp://me:hunter2@{}", broker.rsplit('@').next().unwrap());
    let relay = |broker, schema| {
        vec!["relay", "--database-url", database, "--amqp-url", broker, "--schema", schema]
    };
    for (arguments, expected) in [
        (vec!["migrate", "run"], "pass --database-url, or set DATABASE_URL"),
        (vec!["relay", "--database-url", database], "pass --amqp-url, or set AMQP_URL"),
        (vec!["migrate", "run", "--database-url", "hunter2"], "must look like postgres://"),
        (
            [relay(broker, "any"), vec!["--nats-url", &servers().nats]].concat(),
            "choose with --broker",
        ),
        (relay(broker, "absent"), "run `sendoff migrate run --schema \"absent\"`"),
        (relay(&wrong_login, &world.name), "refused the login"),
        ([relay(broker, &world.name), vec!["--batch-size", "0"]].concat(), "must be from 1"),
    ] {
        let (code, output) = run(&mut sendoff(&arguments)).await;
        assert!(code == 1 && output.contains(expected) && !output.contains("hunter2"), "{output}");
    }
    let (_, help) = run(sendoff(&["relay", "--help"])
        .env("DATABASE_URL", "hunter2")
        .env("AMQP_URL", "hunter2"))
    .await;
    assert!(help.contains("DATABASE_URL") && !help.contains("hunter2"));
}

#[tokio::test]
async fn printed_sql_migrates_a_schema_of_any_name_from_which_to_relay_to_nats() {
    let (world, handled) = (World::new().await, Handled::default());
    let odd = World::open(&format!("{} 'odd\" $$\\", world.name)).await;
    let (code, sql) = run(&mut sendoff(&["migrate", "sql", "--schema", &odd.name])).await;
    let file = servers().folder.join(&world.name);
    std::fs::write(&file, sql).unwrap();
    let psql = ["-1qX", "-vON_ERROR_STOP=1", "-f", file.to_str().unwrap(), &servers().postgres];
    assert_eq!((code, run(Command::new("psql").args(psql)).await), (0, (0, String::new())));
    assert_eq!(odd.store.migrate().await.unwrap(), 0);
    assert_eq!(run(&mut sendoff(&["migrate", "sql", "--after", "1"])).await, (0, String::new()));

    let _consumer =
        Running::consumer(world.group(Transport::Nats, "group").await.on(handled.handler())).await;
    let mut relay =
        sendoff(&["relay", "--schema", &odd.name, "--exchange", &world.name, "--format", "bare"]);
    let _relay = Process::start(
        relay.env("DATABASE_URL", &servers().postgres).env("NATS_URL", &servers().nats),
    );
    odd.commit(&steps(3, 3)).await;
    handled.reach(9).await;
}
