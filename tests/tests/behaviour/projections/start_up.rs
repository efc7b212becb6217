use std::time::Duration;

use sendoff::{
    Catalog, Entry, Error, Event, Message,
    adapter::RelayStore,
    postgres::Sqlx,
    projection::{Coordinator, Projection, Tx},
};
use sendoff_tests::{Running, Step, World, models::*, step, steps, until};

#[derive(serde::Serialize, serde::Deserialize)]
struct Leap(Step);

impl Event for Leap {
    const TYPE: &'static str = "leap";
}

async fn leap(msg: Message<Leap>, tx: Tx<'_, Sqlx>) -> Result<(), sqlx::Error> {
    upsert(Message::for_test(msg.event.0), tx).await
}

async fn ignore(_: Vec<Entry>, _: Tx<'_, Sqlx>) -> Result<(), Error> {
    Ok(())
}

fn leaps(steps: &[Step]) -> Vec<Entry> {
    steps.iter().map(|step| Entry::builder(&Leap(step.clone())).build().unwrap()).collect()
}

#[tokio::test]
async fn a_wrong_definition_is_refused_with_its_remedy() {
    let (world, catalog) = (World::new().await, Catalog::new().event::<Step>().event::<Leap>());
    let _stored = world.coordinator(digests().version(2).on(upsert)).await.build().await.unwrap();
    for (projection, expected) in [
        (Projection::new("Daily_Sales").on(upsert), "kebab-case"),
        (Projection::new("empty"), "has no handler"),
        (Projection::new("twice").on(upsert).on(upsert), "two handlers for `step`"),
        (Projection::new("typo").on_entries(["stpe"], ignore), "did you mean `step`?"),
        (
            Projection::new("absent").table("absent", "").on(upsert),
            "create it with `Projection::migrate`",
        ),
        (
            Projection::new("second").table("digests", "").on(leap),
            "join the two with `together_with`",
        ),
        (digests().on(upsert), "version 2 has been deployed"),
        (digests().version(2).on(upsert).on(leap), "raise its `version`"),
    ] {
        let builder =
            Coordinator::builder(&world.store, world.pool().await, projection).catalog(&catalog);
        let error = builder.build().await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let inline = world.coordinator(digests().version(2).on(upsert)).await.build_inline().await;
    assert!(inline.unwrap_err().to_string().contains("choose another name"));
}

#[tokio::test]
async fn a_new_version_retires_old_replicas_and_gets_the_events_that_they_passed() {
    let (world, written) = (World::new().await, steps(1, 4));
    let old = Running::coordinator(world.coordinator(digests().on(upsert)).await).await;
    world.commit(&written[..1]).await;
    world.commit_entries(&leaps(&written[1..2])).await;
    old.caught_up().await;

    let newer = async || world.coordinator(digests().version(2).on(upsert).on(leap)).await;
    let deployed = newer().await.build().await.unwrap().handle();
    world.commit_entries(&leaps(&written[2..3])).await;
    world.commit(&written[3..]).await;
    until("the old one retires", async || {
        old.handle.health().to_string().contains("a newer version")
    })
    .await;
    assert_eq!(deployed.status().await.unwrap().position, 2);

    Running::coordinator(newer().await).await.caught_up().await;
    assert_eq!(world.model().await, fold(&written));
}

#[tokio::test]
async fn projections_that_share_a_table_are_rebuilt_together() {
    let world = World::new().await;
    let both =
        digests().on(upsert).together_with(Projection::new("leaps").table("digests", "").on(leap));
    let running = Running::coordinator(world.coordinator(both).await).await;
    world.commit(&[step("k0", 0)]).await;
    world.commit_entries(&leaps(&[step("k0", 1)])).await;
    running.handle.rebuild().await.unwrap().finished().await.unwrap();
    assert_eq!(world.model().await, fold(&steps(1, 2)));
}

#[tokio::test]
async fn rows_that_were_there_before_are_not_counted_twice() {
    let world = World::new().await;
    world.commit(&steps(1, 3)).await;
    let (first, outbox) = world.inline(digests().on(upsert)).await;
    first.caught_up().await;
    let as_async = async || world.coordinator(digests().version(2).on(upsert)).await;
    assert!(as_async().await.build().await.unwrap_err().to_string().contains("retire it"));
    first.stop().await;
    assert!(world.value::<bool>("SELECT forget('projection#digests')").await);

    let again = Running::coordinator(as_async().await).await;
    assert!(
        again.handle.status().await.unwrap().needs_rebuild.is_some() && !again.handle.is_whole()
    );
    let mut tx = world.pool().await.begin().await.unwrap();
    assert!(
        outbox
            .emit(&mut tx, &step("k0", 3))
            .await
            .unwrap_err()
            .to_string()
            .contains("no longer runs inline")
    );
    drop(tx);
    again.handle.rebuild().await.unwrap().finished().await.unwrap();
    assert_eq!(world.model().await, fold(&steps(1, 3)));
}

#[tokio::test]
async fn a_new_version_that_needs_pruned_events_leaves_the_old_one_running_unless_told_otherwise() {
    let world = World::new().await;
    let old = Running::coordinator(world.coordinator(digests().on(upsert)).await).await;
    world.commit_entries(&leaps(&steps(1, 1))).await;
    old.caught_up().await;
    assert_eq!(world.store.prune("default", Duration::ZERO, 0).await.unwrap().entries, 1);

    let newer = || digests().version(2).on(upsert).on(leap);
    assert!(
        world
            .coordinator(newer())
            .await
            .build()
            .await
            .unwrap_err()
            .to_string()
            .contains("are pruned")
    );
    world.commit(&steps(1, 2)).await;
    old.caught_up().await;
    Running::coordinator(world.coordinator(newer().accept_pruned_history()).await)
        .await
        .caught_up()
        .await;
    assert_eq!(world.model().await, fold(&steps(1, 2)));
}
