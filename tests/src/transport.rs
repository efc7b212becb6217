use std::time::Duration;

use sendoff::{
    Consumer, ConsumerBuilder, RelayHandle,
    adapter::Claimer,
    nats::{Nats, NatsBuilder},
    postgres::{Inbox, Postgres, Sqlx},
    rabbitmq::RabbitMq,
    redis::RedisClaimer,
};

use crate::{QUICK, Running, World, servers};

/// What a group gets its messages from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the server's name")]
pub enum Transport {
    RabbitMq,
    Nats,
    Postgres,
}

impl Transport {
    /// The server's URL.
    pub fn url(self) -> &'static str {
        match self {
            Self::RabbitMq => &servers().rabbitmq,
            Self::Nats => &servers().nats,
            Self::Postgres => &servers().postgres,
        }
    }
}

/// Makes a test for each transport out of each `async fn(Transport)`.
#[macro_export]
macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn rabbitmq() {
                super::$test($crate::Transport::RabbitMq).await;
            }

            #[tokio::test]
            async fn nats() {
                super::$test($crate::Transport::Nats).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$test($crate::Transport::Postgres).await;
            }
        }
    )*};
}

impl World {
    /// NATS at `url`, with the world's prefix.
    pub fn nats_at(&self, url: &str) -> NatsBuilder {
        Nats::builder(url).prefix(&self.name).ack_wait(Duration::from_secs(8))
    }

    /// NATS, with the world's prefix.
    pub async fn nats(&self) -> Nats {
        self.nats_at(&servers().nats).connect().await.unwrap()
    }

    /// An inbox on an sqlx pool.
    pub async fn inbox(&self) -> Inbox<Sqlx> {
        Inbox::new(&self.store, self.pool().await)
    }

    /// A consumer with claims in Redis, quick retries and no redeliveries.
    pub async fn group(&self, transport: Transport, group: &str) -> ConsumerBuilder<RedisClaimer> {
        self.group_at(transport, transport.url(), group, self.claimer().await).await
    }

    /// The same at any URL, with any claimer.
    pub async fn group_at<C: Claimer>(
        &self,
        transport: Transport,
        url: &str,
        group: &str,
        claimer: C,
    ) -> ConsumerBuilder<C> {
        let builder = match transport {
            Transport::RabbitMq => {
                let broker = RabbitMq::builder(url).exchange(&self.name).connect().await.unwrap();
                Consumer::builder(group, &broker, claimer)
            }
            Transport::Nats => {
                Consumer::builder(group, &self.nats_at(url).connect().await.unwrap(), claimer)
            }
            Transport::Postgres => {
                let store = Postgres::builder(url).schema(&self.name).connect().await.unwrap();
                Consumer::builder(group, &store, claimer)
            }
        };
        builder.backoff(QUICK).redeliveries([])
    }

    /// Runs a relay, if the transport needs one.
    pub async fn feed(&self, transport: Transport) -> Option<Running<RelayHandle>> {
        let relay = match transport {
            Transport::RabbitMq => self.relay(&self.broker().await),
            Transport::Nats => self.relay(&self.nats().await),
            Transport::Postgres => return None,
        };
        Some(Running::relay(relay).await)
    }
}
