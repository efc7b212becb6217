use std::{collections::HashMap, sync::LazyLock};

use tokio::process::Command;

/// The URLs of the private servers.
pub struct Servers {
    /// PostgreSQL's.
    pub postgres: String,
    /// Redis's.
    pub redis: String,
    /// RabbitMQ's.
    pub rabbitmq: String,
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
        }
    });
    &SERVERS
}

/// Runs `./dev` with these arguments, for instance to crash a server.
pub async fn dev(arguments: &[&str]) {
    servers();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev");
    let output = Command::new(script).args(arguments).output().await.unwrap();
    assert!(
        output.status.success(),
        "./dev {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}
