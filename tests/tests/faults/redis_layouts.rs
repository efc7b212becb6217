//! Claims in a Redis Cluster, and behind Sentinel.

use sendoff::{Consumer, conformance, redis::RedisClaimer};
use sendoff_tests::{Handled, RedisNode, Running, World, steps, until};

use crate::servers_to_oneself;

#[tokio::test]
async fn a_cluster_is_found_through_any_of_its_nodes() {
    let (_turn, mut nodes) = (servers_to_oneself().await, Vec::<RedisNode>::new());
    for slots in ["0 5460", "5461 10922", "10923 16383"] {
        let node = RedisNode::start("redis-server", "cluster-enabled yes\ncluster-port BUS").await;
        node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}")).unwrap();
        if let Some(first) = nodes.first() {
            let (_, bus): (String, u16) = first.run("CONFIG GET cluster-port").unwrap();
            node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", first.port)).unwrap();
        }
        nodes.push(node);
    }
    for node in &nodes {
        node.says("CLUSTER INFO", "cluster_state:ok").await;
    }
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let claimer = RedisClaimer::connect(&format!("redis://{closed},127.0.0.1:{}", nodes[1].port))
        .await
        .unwrap();
    conformance::claimer(&claimer).await;

    let (world, handled) = (World::new().await, Handled::default());
    let _consumer =
        Running::consumer(Consumer::builder("group", &world.store, claimer).on(handled.handler()))
            .await;
    world.commit(&steps(100, 3)).await;
    handled.reach(300).await;
    assert!(nodes.iter().all(|node| node.run::<u32>("DBSIZE").unwrap() > 50));
}

#[tokio::test]
async fn claims_follow_the_master_that_sentinel_promotes() {
    let _turn = servers_to_oneself().await;
    let master = RedisNode::start("redis-server", "repl-diskless-sync-delay 0").await;
    let replica =
        RedisNode::start("redis-server", &format!("replicaof 127.0.0.1 {}", master.port)).await;
    replica.says("INFO replication", "master_link_status:up").await;
    let watching = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 500\n\
         sentinel failover-timeout main 2000",
        master.port
    );
    let sentinel = RedisNode::start("redis-sentinel", &watching).await;
    sentinel.says("INFO sentinel", "slaves=1").await;
    let url = |name| format!("redis+sentinel://127.0.0.1:{}/{name}/2", sentinel.port);
    let unknown = RedisClaimer::connect(&url("other")).await.unwrap_err();
    assert!(unknown.to_string().contains("no such master"), "{unknown}");
    let claimer = RedisClaimer::connect(&url("main")).await.unwrap();
    conformance::claimer(&claimer).await;

    let (world, handled, written) = (World::new().await, Handled::default(), steps(10, 4));
    let _consumer =
        Running::consumer(Consumer::builder("group", &world.store, claimer).on(handled.handler()))
            .await;
    world.commit(&written[..20]).await;
    handled.reach(20).await;
    drop(master);
    world.commit(&written[20..]).await;
    handled.reach(40).await;
    until("it is the master", async || {
        replica.run::<String>("INFO").unwrap().contains("role:master")
    })
    .await;
    replica.says("INFO keyspace", "db2:").await;
}
