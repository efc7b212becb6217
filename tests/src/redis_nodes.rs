use std::{net::TcpListener, path::PathBuf};

use redis::{FromRedisValue, RedisResult};
use tokio::process::Command;

use crate::{Process, World, servers, until};

/// A Redis server or sentinel of a test's own, on loopback. Dropping it kills it.
pub struct RedisNode {
    /// Its port.
    pub port: u16,
    _process: Process,
}

impl RedisNode {
    /// Starts one with these lines of configuration, in which `BUS` stands for one more free port.
    pub async fn start(program: &str, configuration: &str) -> Self {
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, bus] = free.map(|listener| listener.local_addr().unwrap().port());
        let folder: PathBuf = servers().folder.join(World::new_name());
        std::fs::create_dir(&folder).unwrap();
        let configuration = configuration.replace("BUS", &bus.to_string());
        let lines = format!("bind 127.0.0.1\nport {port}\nlogfile log\nsave \"\"\n{configuration}");
        std::fs::write(folder.join("redis.conf"), lines).unwrap();
        let process = Process::start(Command::new(program).arg("redis.conf").current_dir(folder));
        let node = Self { port, _process: process };
        until("Redis listens", async || node.run::<String>("PING").is_ok()).await;
        node
    }

    /// Runs a command whose words are between spaces.
    pub fn run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let mut connection = redis::Client::open(("127.0.0.1", self.port))?.get_connection()?;
        redis::Cmd::new().arg(Vec::from_iter(command.split(' '))).query(&mut connection)
    }

    /// Waits until the command's answer holds `text`.
    pub async fn says(&self, command: &str, text: &str) {
        let says = async || self.run::<String>(command).is_ok_and(|answer| answer.contains(text));
        until(&format!("`{command}` says `{text}`"), says).await;
    }
}
