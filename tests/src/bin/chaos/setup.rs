//! What the processes of one run agree on.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tokio_postgres::{Client, Config, NoTls, config::TargetSessionAttrs};

use crate::plants::Plant;

pub(crate) const TOPIC: &str = "chaos";
pub(crate) const VARIABLE: &str = "SENDOFF_CHAOS";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Broker {
    Rabbitmq,
    Nats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Server {
    Rabbitmq,
    Nats,
    Redis,
    Postgres,
}

impl From<Broker> for Server {
    fn from(broker: Broker) -> Self {
        if broker == Broker::Nats { Self::Nats } else { Self::Rabbitmq }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    /// Of the schema, the exchange or stream, and the claims' namespace.
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) broker: Broker,
    pub(crate) postgres_url: String,
    pub(crate) broker_url: String,
    pub(crate) redis_url: String,
    pub(crate) is_packed: bool,
    pub(crate) lease: Option<Duration>,
    pub(crate) plant: Option<Plant>,
}

impl Setup {
    pub(crate) fn inherited() -> Result<Self> {
        Ok(serde_json::from_str(&std::env::var(VARIABLE)?)?)
    }

    pub(crate) fn url(&mut self, server: Server) -> &mut String {
        match server {
            Server::Postgres => &mut self.postgres_url,
            Server::Redis => &mut self.redis_url,
            Server::Rabbitmq | Server::Nats => &mut self.broker_url,
        }
    }

    /// A follower's lease, which faults are scaled to.
    pub(crate) fn pace(&self) -> Duration {
        self.lease.unwrap_or(Duration::from_secs(10))
    }

    /// Where the groups on the broker record what they have acknowledged.
    pub(crate) fn acks(&self) -> PathBuf {
        self.folder.join("acks")
    }

    /// How the application's own connections are made.
    pub(crate) fn database(&self) -> Result<Config> {
        let mut config: Config = self.postgres_url.parse()?;
        config.options(format!("-c search_path={}", self.name));
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        Ok(config)
    }

    pub(crate) async fn client(&self) -> Result<Client> {
        let (client, connection) = self.database()?.connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }
}
