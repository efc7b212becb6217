use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use tokio::process::Command;

/// The URLs of the private servers.
pub struct Servers {
    /// PostgreSQL's.
    pub postgres: String,
    /// Redis's.
    pub redis: String,
    /// RabbitMQ's.
    pub rabbitmq: String,
    /// NATS's, which also speaks TLS.
    pub nats: String,
    /// PgBouncer's, in front of PostgreSQL.
    pub pgbouncer: String,
    /// Redis's with TLS.
    pub rediss: String,
    /// RabbitMQ's with TLS.
    pub amqps: String,
    /// A Python that has pika.
    pub python: String,
    /// Where the servers keep their files, which goes with them.
    pub folder: PathBuf,
}

/// Reads the URLs from `./dev`'s own folder, so that no test can reach a server named by an export.
pub fn servers() -> &'static Servers {
    static SERVERS: LazyLock<Servers> = LazyLock::new(|| {
        let folder = std::env::var("SENDOFF_DEV_DIR")
            .expect("these tests need servers: run `./dev test`, or `eval \"$(./dev up)\"` first");
        let exports =
            std::fs::read_to_string(format!("{folder}/env")).expect("the servers are down");
        let urls: HashMap<_, _> = exports
            .lines()
            .filter_map(|line| line.strip_prefix("export ")?.split_once('='))
            .collect();
        let url = |name| urls[name].to_owned();
        Servers {
            postgres: url("DATABASE_URL"),
            redis: url("REDIS_URL"),
            rabbitmq: url("AMQP_URL"),
            nats: url("NATS_URL"),
            pgbouncer: url("SENDOFF_DEV_PGBOUNCER_URL"),
            rediss: url("SENDOFF_DEV_REDISS_URL"),
            amqps: url("SENDOFF_DEV_AMQPS_URL"),
            python: url("SENDOFF_DEV_PYTHON"),
            folder: folder.into(),
        }
    });
    &SERVERS
}

/// Runs `./dev` with these arguments, for instance to crash a server, and returns what it prints.
pub async fn dev(arguments: &[&str]) -> String {
    dev_in(&servers().folder, arguments).await
}

/// The same for a node of a cluster, by its folder.
pub async fn dev_in(folder: &Path, arguments: &[&str]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev");
    let output = Command::new(script).args(arguments).env("SENDOFF_DEV_DIR", folder).output();
    let output = output.await.unwrap();
    assert!(
        output.status.success(),
        "./dev {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Kills a server.
pub async fn crash(server: &str) {
    if server == "rabbitmq" {
        // RabbitMQ 3.10 records a new quorum queue lazily, and does not restart one that it has not.
        let sync = "[dets:sync(Table) || Table <- dets:all()], catch mnesia:sync_log().";
        dev(&["rabbitmqctl", "eval", sync]).await;
    }
    dev(&["crash", server]).await;
}
