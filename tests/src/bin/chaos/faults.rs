use std::{cell::Cell, collections::HashMap, fmt, time::SystemTime};

use anyhow::Result;
use clap::ValueEnum;
use sendoff_tests::{Proxy, crash, dev, until};
use tokio::sync::Mutex;

use crate::{
    fleet::Fleet,
    name,
    setup::{Broker, Server, Setup},
    workers::Role,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    /// SIGKILL for one of our processes
    Kill,
    /// SIGSTOP, and later SIGCONT
    Freeze,
    /// SIGTERM
    Restart,
    /// A server is killed, and later started
    Crash,
    /// All connections to a server close
    Cut,
    /// They pass nothing for a while
    Stall,
    /// They never pass anything again, and never close
    HalfOpen,
    /// RabbitMQ's memory alarm
    Alarm,
    /// Redis forgets everything
    Flush,
    /// A projection is rebuilt
    Rebuild,
    /// All that may be pruned is
    Prune,
    #[value(hide = true)]
    Failover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Process(Role),
    Server(Server),
    Projection { name: &'static str, in_place: bool },
    Journal,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) kind: Kind,
    pub(crate) target: Target,
}

impl Fault {
    pub(crate) fn all(broker: Broker) -> Vec<Self> {
        let processes = Vec::from_iter(Role::value_variants().iter().copied().map(Target::Process));
        let servers = [Server::Postgres, broker.into(), Server::Redis].map(Target::Server);
        let rebuilds = [("rebuilt", false), ("rebuilt", true), ("inline", false)]
            .map(|(name, in_place)| Target::Projection { name, in_place });
        let of_kind = |&kind: &Kind| {
            let targets: &[_] = match kind {
                Kind::Kill | Kind::Freeze | Kind::Restart => &processes,
                Kind::Crash | Kind::Cut | Kind::Stall | Kind::HalfOpen => &servers,
                Kind::Alarm if broker == Broker::Rabbitmq => &[Target::Server(Server::Rabbitmq)],
                Kind::Flush => &[Target::Server(Server::Redis)],
                Kind::Rebuild => &rebuilds,
                Kind::Prune => &[Target::Journal],
                Kind::Alarm | Kind::Failover => &[],
            };
            Vec::from_iter(targets.iter().map(|&target| Self { kind, target }))
        };
        Kind::value_variants().iter().flat_map(of_kind).collect()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match self.target {
            Target::Process(role) => name(role),
            Target::Server(server) => name(server),
            Target::Projection { name, in_place: true } => format!("`{name}` in place"),
            Target::Projection { name, .. } => format!("`{name}`"),
            Target::Journal => "journal".to_owned(),
        };
        write!(f, "{} {target}", name(self.kind))
    }
}

pub(crate) struct Injector<'a> {
    /// With the servers' own URLs.
    setup: &'a Setup,
    fleet: &'a Fleet,
    proxies: HashMap<Server, Proxy>,
    /// Faults overlap, except on one target.
    turns: HashMap<Target, Mutex<()>>,
    /// Claims from before this may be gone.
    pub(crate) redis_lost_at: Cell<SystemTime>,
}

impl<'a> Injector<'a> {
    pub(crate) fn new(setup: &'a Setup, fleet: &'a Fleet, proxies: HashMap<Server, Proxy>) -> Self {
        let turns = Fault::all(setup.broker).into_iter().map(|it| (it.target, Mutex::new(())));
        let redis_lost_at = Cell::new(SystemTime::UNIX_EPOCH);
        Self { setup, fleet, proxies, turns: turns.collect(), redis_lost_at }
    }

    /// A fault that lasts is undone after `meanwhile`. `pick` is a replica's number, or else stands
    /// for the one that holds a lease.
    pub(crate) async fn inject(
        &self,
        Fault { kind, target }: Fault,
        pick: usize,
        meanwhile: impl Future<Output = ()>,
    ) -> Result<()> {
        let _turn = self.turns[&target].lock().await;
        match target {
            Target::Process(role) => self.signal(kind, role, pick, meanwhile).await,
            Target::Server(server) => self.upset(kind, server, meanwhile).await?,
            Target::Projection { name, in_place } => {
                self.insist(&format!("SELECT request_rebuild('{name}', {in_place})")).await;
            }
            Target::Journal => self.insist("SELECT prune(false, 0, 0)").await,
        }
        Ok(())
    }

    async fn signal(&self, kind: Kind, role: Role, pick: usize, meanwhile: impl Future) {
        let leader = if pick > 1 { self.leader(role).await.ok() } else { None };
        let mut process = self.fleet.pick(role, leader, pick % 2).await;
        // It may have failed to start, during another fault.
        if process.ended().is_some() {
            return;
        }
        match kind {
            Kind::Kill => process.signal("KILL").await,
            Kind::Restart => process.signal("TERM").await,
            _ => {
                process.signal("STOP").await;
                meanwhile.await;
                process.signal("CONT").await;
            }
        }
    }

    async fn leader(&self, role: Role) -> Result<u32> {
        let follower = match role {
            Role::Writer => "projection#inline",
            Role::Relay => "default",
            Role::Consumer => "group#journal",
            Role::Projector => "projection#ledger",
        };
        let owner = "SELECT substring(owner FROM ':([0-9]+)/')::oid FROM followers WHERE name = $1";
        Ok(self.setup.client().await?.query_one(owner, &[&follower]).await?.try_get(0)?)
    }

    async fn upset(&self, kind: Kind, server: Server, meanwhile: impl Future) -> Result<()> {
        let set_watermark =
            async |it| dev(&["rabbitmqctl", "set_vm_memory_high_watermark", it]).await;
        match kind {
            Kind::Cut => self.proxies[&server].cut(),
            Kind::HalfOpen => self.proxies[&server].go_silent(),
            Kind::Stall => {
                self.proxies[&server].stall(true);
                meanwhile.await;
                self.proxies[&server].stall(false);
            }
            Kind::Crash => {
                crash(&name(server)).await;
                meanwhile.await;
                dev(&["start", &name(server)]).await;
            }
            Kind::Alarm => {
                set_watermark("0").await;
                meanwhile.await;
                set_watermark("0.4").await;
            }
            Kind::Flush => {
                let redis = redis::Client::open(&*self.setup.redis_url)?;
                redis::cmd("FLUSHALL").exec(&mut redis.get_connection()?)?;
            }
            _ => drop(dev(&["failover", &name(server)]).await),
        }
        if server == Server::Redis && matches!(kind, Kind::Crash | Kind::Flush | Kind::Failover) {
            self.redis_lost_at.set(SystemTime::now());
        }
        Ok(())
    }

    async fn insist(&self, sql: &str) {
        let run = async || anyhow::Ok(self.setup.client().await?.batch_execute(sql).await?);
        until("the database answers", async || run().await.is_ok()).await;
    }
}
