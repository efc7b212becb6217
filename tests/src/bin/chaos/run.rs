//! One run, from an empty schema to its verdict.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_util::future::try_join_all;
use sendoff_tests::{Proxy, World, dev, servers};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Args,
    checker::Verdict,
    faults::{Fault, Injector, Kind, Target},
    fleet::Fleet,
    history::{self, catch_up},
    name,
    setup::{Broker, Server, Setup},
    workers,
};

pub(crate) async fn run(args: &Args, cluster: Option<Server>) -> Result<Verdict> {
    let setup = prepare(args, cluster).await?;
    let (mut proxied, mut proxies) = (setup.clone(), HashMap::new());
    for server in [Server::Postgres, setup.broker.into(), Server::Redis] {
        if Some(server) != cluster {
            let proxy = Proxy::to(proxied.url(server)).await;
            proxied.url(server).clone_from(&proxy.url);
            proxies.insert(server, proxy);
        }
    }
    let fleet = Fleet::start(proxied, args.seed)?;
    let injector = Injector::new(&setup, &fleet, proxies);
    let scenario = async {
        // What is lost even before the first fault belongs in the verdict.
        if let Err(error) = catch_up(&setup, SystemTime::UNIX_EPOCH).await {
            println!("{error}");
        }
        let menu = menu(args, setup.broker, cluster)?;
        let faults = match (args.soak, args.recovery) {
            (true, _) => soak(args, &fleet).await,
            (_, true) => time_each(&menu, &setup, &injector).await?,
            _ => storm(args, &menu, &setup, &injector).await?,
        };
        let mut verdict = history::gather(&setup, injector.redis_lost_at.get()).await?.check();
        verdict.panics = fleet.panics()?.iter().inspect(|panic| println!("{panic}")).count();
        verdict.faults = faults;
        anyhow::Ok(verdict)
    };
    let verdict = tokio::select! {
        verdict = scenario => verdict?,
        Err(error) = fleet.supervise() => return Err(error),
    };
    drop(injector);
    drop(fleet);
    if let Some(server) = cluster {
        dev(&["disband", &name(server)]).await;
    }
    if verdict.has_held() || args.plant.is_some() {
        std::fs::remove_dir_all(&setup.folder)?;
    } else {
        println!("the processes' logs are in {}", setup.folder.display());
    }
    Ok(verdict)
}

async fn prepare(args: &Args, cluster: Option<Server>) -> Result<Setup> {
    let (servers, name) = (servers(), World::new_name());
    let broker = match (cluster, args.broker) {
        (Some(Server::Nats), _) => Broker::Nats,
        (Some(Server::Rabbitmq), _) => Broker::Rabbitmq,
        (_, Some(broker)) => broker,
        _ => [Broker::Rabbitmq, Broker::Nats][args.seed as usize % 2],
    };
    let mut setup = Setup {
        // Beside the servers' folder, which goes when they do.
        folder: servers.folder.parent().unwrap_or(Path::new(".")).join(format!("chaos-{name}")),
        name,
        broker,
        postgres_url: servers.postgres.clone(),
        broker_url: if broker == Broker::Nats { &servers.nats } else { &servers.rabbitmq }.clone(),
        redis_url: servers.redis.clone(),
        is_packed: args.seed % 4 >= 2,
        lease: args.lease.map(Duration::from_secs),
        plant: args.plant,
    };
    println!("on {}, {}", crate::name(broker), if setup.is_packed { "packed" } else { "unpacked" });
    std::fs::create_dir(&setup.folder)?;
    if let Some(server) = cluster {
        println!("starting a cluster of {}", crate::name(server));
        *setup.url(server) = dev(&["cluster", &crate::name(server)]).await;
    }
    let client = setup.client().await?;
    history::create_tables(&client, &setup.name).await?;
    workers::prepare(setup.clone()).await?;
    if let Some(plant) = args.plant {
        plant.sow(&client).await?;
    }
    Ok(setup)
}

fn menu(args: &Args, broker: Broker, cluster: Option<Server>) -> Result<Vec<Fault>> {
    if let Some(server) = cluster {
        return Ok(vec![Fault { kind: Kind::Failover, target: Target::Server(server) }]);
    }
    let mut menu = Fault::all(broker);
    menu.retain(|fault| args.faults.is_empty() || args.faults.contains(&fault.kind));
    ensure!(!menu.is_empty(), "none of those faults fits {}", name(broker));
    Ok(menu)
}

/// Faults at random, which overlap with each other and with recoveries. Returns how many.
async fn storm(
    args: &Args,
    menu: &[Fault],
    setup: &Setup,
    injector: &Injector<'_>,
) -> Result<usize> {
    let (mut random, began, mut faults) = (Rng::with_seed(args.seed), Instant::now(), Vec::new());
    let (mut at, end) = (Duration::ZERO, Duration::from_secs(args.seconds));
    // A cluster must be whole again before it loses another node.
    let spacing = if menu[0].kind == Kind::Failover { 4.5 } else { 0.8 };
    loop {
        at += setup.pace().mul_f64(spacing * (0.2 + random.f64()));
        if at > end {
            break;
        }
        let (fault, pick) = (menu[random.usize(..menu.len())], random.usize(..4));
        let lasts = setup.pace().mul_f64(match fault.kind {
            Kind::Freeze => 0.2 + random.f64() * 2.5,
            _ => 0.1 + random.f64(),
        });
        faults.push(async move {
            sleep_until(began + at).await;
            println!("{:>7.1} s  {fault}", at.as_secs_f64());
            injector.inject(fault, pick, async { sleep(lasts).await }).await
        });
    }
    let count = try_join_all(faults).await?.len();
    sleep_until(began + end).await;
    Ok(count)
}

/// Times a frozen process from its freezing, and any other fault from its end.
async fn time_each(menu: &[Fault], setup: &Setup, injector: &Injector<'_>) -> Result<usize> {
    const LEADER: usize = 2;
    for &fault in menu {
        let from = SystemTime::now() - Duration::from_secs(3);
        let recover = async || {
            let began = Instant::now();
            match catch_up(setup, from).await {
                Ok(()) => println!("{:>7.1} s  {fault}", began.elapsed().as_secs_f64()),
                Err(_) => println!("    never  {fault}"),
            }
        };
        if fault.kind == Kind::Freeze {
            injector.inject(fault, LEADER, recover()).await?;
        } else if fault.kind == Kind::Failover {
            // It ends only when the crashed node is back, which nothing should wait for.
            let watch = longest_gap(setup, injector.inject(fault, LEADER, async {}));
            println!("{:>7.1} s  {fault}", watch.await?.as_secs_f64());
        } else {
            injector.inject(fault, LEADER, async { sleep(setup.pace() / 2).await }).await?;
            recover().await;
        }
        sleep(setup.pace() / 2).await;
        catch_up(setup, from).await?;
    }
    Ok(menu.len())
}

/// The longest that catching up takes, at any time during `fault`.
async fn longest_gap(setup: &Setup, fault: impl Future<Output = Result<()>>) -> Result<Duration> {
    let (from, is_over, mut longest) =
        (SystemTime::now(), std::cell::Cell::new(false), Duration::ZERO);
    let watch = async {
        while !is_over.get() {
            let began = Instant::now();
            catch_up(setup, from).await?;
            longest = longest.max(began.elapsed());
        }
        anyhow::Ok(())
    };
    let fault = async { (fault.await, is_over.set(true)).0 };
    tokio::try_join!(fault, watch).map(|_| longest)
}

async fn soak(args: &Args, fleet: &Fleet) -> usize {
    let began = Instant::now();
    for tenth in 1..=10 {
        sleep_until(began + Duration::from_secs(args.seconds) * tenth / 10).await;
        println!("{:>7.1} s  {}", began.elapsed().as_secs_f64(), fleet.memory().await);
    }
    0
}
