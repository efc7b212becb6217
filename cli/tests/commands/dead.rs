//! `dead` and `dlq`.

use sendoff::Entry;
use sendoff_tests::{
    Handled, Process, Running, Transport, World, on_each_transport, step, steps, until,
};
use serde_json::json;

use crate::{
    harness::{Billing, Cli, answering, each},
    looking::picky,
};

on_each_transport!(
    dead_letters_are_looked_at_and_chosen_by_id_or_filter,
    an_interrupted_redrive_loses_nothing
);

#[tokio::test]
async fn a_relays_dead_entries_are_retried_or_discarded_after_asking() {
    let (world, broker) = (World::new().await, picky());
    let cli = Cli(&world, Transport::Postgres);
    let entry = |id: &str, key| Entry::builder(&step(key, 0)).id(id).build().unwrap();
    world
        .commit_entries(&[
            entry("bad-1", "a"),
            entry("bad-2", "b"),
            entry("bad-3", "c"),
            entry("behind", "a"),
        ])
        .await;
    let relay = Running::relay(world.relay(&broker).max_attempts(1)).await;
    relay.reach([1, 0, 3]).await;
    assert_eq!(each(&cli.json("dead list").await, "id"), ["bad-1", "bad-2", "bad-3"]);
    assert_eq!(cli.json("dead list --by-cause").await["causes"][0]["count"], 3);
    cli.expect("dead list --key b", 0, "bad-2 is too large").await;
    cli.expect("dead list --relay other", 1, "there are: default").await;

    cli.expect("dead discard", 1, "or pass --all").await;
    cli.expect("dead discard --all --dry-run", 0, "would discard for good 3").await;
    cli.expect("dead discard bad-1", 1, "pass --yes").await;
    assert_eq!(answering(&mut cli.command("dead discard bad-1"), "n\n").await.0, 1);
    relay.reach([1, 0, 3]).await;
    assert_eq!(answering(&mut cli.command("dead discard bad-1"), "y\n").await.0, 0);
    relay.reach([0, 2, 2]).await;
    cli.expect("show bad-1", 0, "discarded by a person").await;

    broker.answer(|_| Ok(()));
    cli.expect("dead retry bad-2 other", 1, "1 of the 2 ids are not among the dead").await;
    cli.expect("dead retry --all", 0, "sent back 1").await;
    relay.reach([0, 4, 0]).await;
    assert_eq!(cli.json("dead list --by-cause").await, json!({ "total": 0, "causes": [] }));
}

async fn count_reaches(cli: &Cli<'_>, count: u64) {
    until(&format!("{count} are dead"), async || cli.json("group list").await[0]["dead"] == count)
        .await;
}

async fn dead_letters_are_looked_at_and_chosen_by_id_or_filter(transport: Transport) {
    let (world, other) = (World::new().await, Handled::default());
    let (cli, billing) = (Cli(&world, transport), Billing::start(&world, transport).await);
    let _other = Running::consumer(world.group(transport, "other").await.on(other.handler())).await;
    let _relay = world.feed(transport).await;
    let entry = |n| Entry::builder(&step(&format!("k{n}"), n)).id(format!("e{n}")).build().unwrap();
    world.commit_entries(&[0, 1, 2, 3, 4].map(entry)).await;
    count_reaches(&cli, 5).await;

    // More often than RabbitMQ 4 would deliver a message, and several at once.
    for _ in 0..8 {
        let look = async || {
            assert_eq!(each(&cli.json("dlq list billing").await, "reason"), ["handler_reject"; 5])
        };
        tokio::join!(look(), look(), look());
    }
    let causes = json!([
        { "cause": "handler_reject: card # has expired", "count": 3 },
        { "cause": "handler_reject: the <b>bank</b> says no", "count": 2 },
    ]);
    assert_eq!(cli.json("dlq list billing --by-cause").await["causes"], causes);
    assert_eq!(cli.json("dlq show billing e2").await["attempts"], 1);
    cli.expect("dlq show billing e2", 0, r#""payload":{"key":"k2","n":2}"#).await;
    cli.expect("dlq show billing none", 1, "nothing dead with the id `none`").await;
    cli.expect("dlq list biling", 1, "there are: billing, other").await;

    billing.fix();
    cli.expect("dlq redrive billing --all --dry-run", 0, "would send back 5").await;
    cli.expect("dlq redrive billing e0", 0, "sent back 1").await;
    assert_eq!(answering(&mut cli.command("dlq discard billing --key k2"), "yes\n").await.0, 0);
    cli.expect("dlq redrive billing --error BANK", 0, "sent back 2").await;
    billing.handled.reach(3).await;
    assert_eq!(each(&cli.json("dlq list billing").await, "id"), ["e4"]);
    other.reach(5).await;
    assert_eq!((billing.handled.steps().len(), other.steps().len()), (3, 5));
}

async fn an_interrupted_redrive_loses_nothing(transport: Transport) {
    let world = World::new().await;
    let (cli, billing) = (Cli(&world, transport), Billing::start(&world, transport).await);
    let _relay = world.feed(transport).await;
    world.commit(&steps(600, 1)).await;
    count_reaches(&cli, 600).await;

    billing.fix();
    let redrive = Process::start(&mut cli.command("dlq redrive billing --all"));
    billing.handled.reach(1).await;
    drop(redrive);
    let finish = async || {
        cli.expect("dlq redrive billing --all", 0, "sent back").await;
        billing.handled.steps().len() >= 600
    };
    until("the rest follow", finish).await;
    billing.handled.reach(600).await;
    assert_eq!(billing.handled.steps().len(), 600);
}
