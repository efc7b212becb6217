use sendoff::Entry;
use sendoff_tests::{Running, Transport, World, models, steps, until};

use crate::harness::{Cli, answering, each};

#[tokio::test]
async fn a_projection_is_rebuilt_paused_and_resumed_without_its_code() {
    let (world, written) = (World::new().await, steps(5, 20));
    let cli = Cli(&world, Transport::Postgres);
    let start = async || Running::coordinator(world.coordinator(models::reduced()).await).await;
    let running = start().await;
    world.commit(&written[..50]).await;
    running.caught_up().await;
    assert_eq!(each(&cli.json("projection list").await, "phase"), ["live"]);
    cli.expect("projection status digest", 1, "there are: digests").await;

    world.execute("DELETE FROM digests").await;
    cli.expect("projection rebuild digests --in-place", 1, "would empty the model").await;
    cli.expect("projection rebuild digests --dry-run", 0, "would rebuild digests in a shadow")
        .await;
    assert!(world.model().await.is_empty());
    cli.expect("projection rebuild digests", 0, "digests is rebuilt").await;
    assert_eq!(world.model().await, models::fold(&written[..50]));
    cli.expect("projection rebuild digests --in-place --yes", 0, "reset: 0 of 50").await;

    cli.expect("projection pause digests", 0, "is paused").await;
    until("it has noticed", async || running.handle.health().to_string().contains("paused")).await;
    world.commit(&written[50..]).await;
    assert_eq!(cli.json("projection status digests").await["pending_events"], 50);
    cli.expect("projection resume digests", 0, "no longer paused").await;
    running.caught_up().await;

    running.stop().await;
    cli.expect(
        "projection rebuild digests --patience 0s",
        1,
        "no running application has picked it up",
    )
    .await;
    cli.expect("projection rebuild digests --no-wait", 1, "is being rebuilt already").await;
    cli.expect("projection cancel digests", 0, "no application runs it now").await;
    start().await.caught_up().await;
    cli.expect("projection status digests", 0, "had its rebuild cancelled").await;
    assert_eq!(world.model().await, models::fold(&written));
}

#[tokio::test]
async fn a_stuck_projection_is_restarted_or_skips_its_event() {
    let world = World::new().await;
    let cli = Cli(&world, Transport::Postgres);
    let running =
        Running::coordinator(world.coordinator(models::digests().on(models::upsert)).await).await;
    cli.expect("projection restart digests", 1, "is not stuck").await;
    world.commit_entries(&[Entry::raw("step", "[]").id("misfit").build().unwrap()]).await;
    world.commit(&steps(2, 1)).await;
    running.fault().await;
    cli.expect("status --check", 3, "projection digests is stuck on `step` at position 1").await;
    assert_eq!(cli.json("show misfit").await["projections"][0]["progress"], "stuck");

    cli.expect("projection restart digests", 0, "will try the event again").await;
    running.fault().await;
    cli.expect("projection skip digests 2 --yes", 1, "is not stuck at position 2").await;
    cli.expect("projection skip digests --dry-run", 0, "would go on without misfit").await;
    assert_eq!(answering(&mut cli.command("projection skip digests"), "y\n").await.0, 0);
    running.caught_up().await;
    assert_eq!(each(&cli.json("projection status digests").await["skipped"], "id"), ["misfit"]);
    cli.expect("projection rebuild digests", 1, "has halted its rebuild").await;
    cli.expect("projection cancel digests", 0, "will give its rebuild up").await;
    running.caught_up().await;
    cli.expect("projection rebuild digests --tenant acme", 1, "needs a `tenant_column`").await;
}
