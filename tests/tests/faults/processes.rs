use std::time::{Duration, SystemTime};

use sendoff::{Disposition, Entry, adapter::RelayStore};
use sendoff_tests::{
    Handled, Process, Running, Transport, World, assert_all_arrived_in_key_order, eventually, step,
    steps, until,
};
use tokio::process::Command;

use crate::servers_to_oneself;

fn worker(role: &str, world: &World) -> Process {
    Process::start(Command::new(env!("CARGO_BIN_EXE_worker")).args([role, &world.name]))
}

/// The relay that holds the lease, once it has published more than `past`.
async fn leader<'a>(world: &World, relays: &'a [Process], past: i64) -> &'a Process {
    let owner =
        format!("SELECT substring(owner FROM ':([0-9]+)/') FROM standings WHERE position > {past}");
    let id =
        eventually("the relay is under way", async || world.column::<String>(&owner).await.pop())
            .await;
    relays.iter().find(|relay| relay.id().to_string() == id).unwrap()
}

#[tokio::test]
async fn killing_one_leader_and_freezing_the_next_loses_and_reorders_nothing() {
    let (_turn, world) = (servers_to_oneself().await, World::new().await);
    world.declare("group").await;
    let written = steps(50, 400);
    world.commit(&written[..10_000]).await;
    let relays = [(); 3].map(|()| worker("relay", &world));

    leader(&world, &relays, 1000).await.signal("KILL").await;
    world.commit(&written[10_000..]).await;
    let frozen = leader(&world, &relays, 11_000).await;
    frozen.signal("STOP").await;
    world.commit(&[step("last", 0)]).await;
    let third = leader(&world, &relays, 20_000).await;
    assert_ne!(third.id(), frozen.id());

    // It wakes with an old position in hand, and must not store it.
    world
        .execute(
            "CREATE TABLE rewinds (position bigint);
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS
                 $$ BEGIN INSERT INTO rewinds VALUES (NEW.position); RETURN NEW; END $$;
             CREATE TRIGGER note AFTER INSERT ON progress FOR EACH ROW WHEN (NEW.position < 20001) EXECUTE FUNCTION note()",
        )
        .await;
    frozen.signal("CONT").await;
    third.signal("KILL").await;
    world.commit(&[step("last", 1)]).await;
    assert_eq!(leader(&world, &relays, 20_001).await.id(), frozen.id());
    assert_eq!(world.value::<i64>("SELECT count(*) FROM rewinds").await, 0);

    // The position is past the keys that were set aside for their backlog, too.
    let is_drained = async || world.store.status("default").await.unwrap().published == 20_002;
    until("all are published", is_drained).await;
    let arrived = world.take_raw("group", world.depth("group").await).await;
    let arrived: Vec<_> = arrived
        .iter()
        .map(|message| Entry::from_envelope("", &message.data).unwrap().decode().unwrap())
        .collect();
    assert_all_arrived_in_key_order(
        &[written, vec![step("last", 0), step("last", 1)]].concat(),
        &arrived,
    );
}

async fn world_with_work(steps: &[sendoff_tests::Step]) -> World {
    let world = World::new().await;
    world
        .execute(
            "CREATE TABLE starts (key text, n bigint); CREATE TABLE effects (key text, n bigint)",
        )
        .await;
    world.declare("workers").await;
    world.commit(steps).await;
    Running::relay(world.relay(&world.broker().await))
        .await
        .reach([0, steps.len() as u64, 0])
        .await;
    world
}

#[tokio::test]
async fn what_a_killed_consumer_had_begun_is_handled_by_another_and_nothing_else_is() {
    let _turn = servers_to_oneself().await;
    let world =
        world_with_work(&[vec![step("hangs", 0), step("hangs", 1)], steps(10, 2)].concat()).await;
    let (doomed, handled) = (worker("consumer", &world), Handled::default());
    let mut redis =
        redis::Client::open(&*sendoff_tests::servers().redis).unwrap().get_connection().unwrap();
    let mut done = || {
        let keys: Vec<String> =
            redis::cmd("KEYS").arg(format!("{}:*", world.name)).query(&mut redis).unwrap();
        let is_done = |key: &&String| {
            redis::cmd("GET").arg(key).query::<String>(&mut redis).unwrap() == "done"
        };
        keys.iter().filter(is_done).count()
    };
    until("all but the hanging key is done", async || done() == 20).await;
    doomed.signal("KILL").await;

    let next = Running::consumer(world.consumer("workers").await.on(handled.handler())).await;
    handled.reach(2).await;
    next.stop().await;
    assert_eq!(handled.steps(), [step("hangs", 0), step("hangs", 1)]);
    assert_eq!(world.value::<i64>("SELECT count(*) FROM effects").await, 20);
}

#[tokio::test]
async fn a_message_that_kills_its_process_is_dead_lettered_without_its_neighbours() {
    let _turn = servers_to_oneself().await;
    let world = world_with_work(&[vec![step("aborts", 0)], steps(8, 1)].concat()).await;
    let looking = world.consumer("workers").await.on(Handled::default().handler());
    let (looking, mut consumer) =
        (looking.build().await.unwrap().handle(), worker("consumer", &world));
    let all_settled = async || {
        if consumer.ended().is_some() {
            consumer = worker("consumer", &world);
        }
        let letters = looking.dead_letters(10).await.unwrap();
        let effects = world.value::<i64>("SELECT count(DISTINCT key) FROM effects").await;
        (!letters.is_empty() && effects == 8).then_some(letters)
    };
    let letters = eventually("the poison is out of the way", all_settled).await;
    assert_eq!(
        Vec::from_iter(letters.iter().map(|letter| (&*letter.reason, letter.attempts))),
        [("crashed", 5)]
    );
    assert_eq!(letters[0].entry().unwrap().key(), Some("aborts"));
    assert!(world.value::<i64>("SELECT count(*) FROM starts WHERE key = 'aborts'").await <= 5);
}

#[tokio::test]
async fn a_death_between_the_inboxs_commit_and_the_ack_leaves_one_effect() {
    let (_turn, world) = (servers_to_oneself().await, world_with_work(&[step("k", 0)]).await);
    let mut dying = worker("dying-inbox", &world);
    until("it has died", async || dying.ended().is_some()).await;

    let (url, inbox, handled) =
        (Transport::RabbitMq.url(), world.inbox().await, Handled::default());
    let next = world.group_at(Transport::RabbitMq, url, "workers", inbox).await;
    let (settled, mut settlements) = tokio::sync::mpsc::unbounded_channel();
    let next = next.on_settled(move |it| settled.send(it.disposition).unwrap());
    let _next = Running::consumer(next.on(handled.handler())).await;
    assert_eq!(settlements.recv().await, Some(Disposition::Ack));
    assert_eq!(
        (world.value::<i64>("SELECT count(*) FROM effects").await, handled.steps()),
        (1, vec![])
    );
}

#[tokio::test]
async fn a_host_whose_clock_is_ten_minutes_ahead_takes_no_lease_and_does_nothing_early() {
    let (_turn, world) = (servers_to_oneself().await, world_with_work(&steps(5, 1)).await);
    let in_five_minutes = SystemTime::now() + Duration::from_secs(300);
    let scheduled = Entry::builder(&step("later", 0)).deliver_at(in_five_minutes).build().unwrap();
    world.commit_entries(&[scheduled]).await;
    let lease = "SELECT acquire('default', 'elsewhere', 5); \
                 CREATE TABLE lapse AS SELECT lease_until AS at FROM standings; \
                 CREATE TABLE takeovers (at timestamptz DEFAULT clock_timestamp()); \
                 CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS \
                     $$ BEGIN INSERT INTO takeovers DEFAULT VALUES; RETURN NEW; END $$; \
                 CREATE TRIGGER note AFTER UPDATE ON followers FOR EACH ROW EXECUTE FUNCTION note()";
    until("the last relay has let go", async || {
        world.value("SELECT lease_until < now() FROM standings").await
    })
    .await;
    world.execute(lease).await;

    // Run as `faketime`'s child, it would outlive a kill.
    let library = Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]).output().await;
    let library = String::from_utf8(library.unwrap().stdout).unwrap();
    let clock = [
        ("LD_PRELOAD", library.trim()),
        ("FAKETIME", "+10m"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("TZ", "Asia/Kathmandu"),
    ];
    let date = Command::new("date").arg("+%s").envs(clock).output().await.unwrap().stdout;
    let ahead = Duration::from_secs(String::from_utf8(date).unwrap().trim().parse().unwrap());
    assert!(SystemTime::UNIX_EPOCH + ahead > in_five_minutes, "the clock is not faked");
    let _relay = Process::start(
        Command::new(env!("CARGO_BIN_EXE_worker")).args(["relay", &world.name]).envs(clock),
    );

    for n in 0..2 {
        world.commit(&[step("now", n)]).await;
        until("it has relayed", async || world.depth("workers").await == 6 + n).await;
    }
    assert!(
        world
            .value::<bool>("SELECT min(takeovers.at) >= min(lapse.at) FROM takeovers, lapse")
            .await
    );
    let counts = "SELECT count(*) FROM entries UNION ALL SELECT count(*) FROM scheduled";
    assert_eq!(world.column::<i64>(counts).await, [7, 1]);
}
