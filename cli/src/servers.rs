use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use sendoff::{
    Format,
    nats::{Nats, NatsBuilder},
    operations::{Group, Operator},
    postgres::Postgres,
    rabbitmq::{RabbitMq, RabbitMqBuilder},
};

use crate::Outcome;

#[derive(Args)]
#[command(next_help_heading = "Servers")]
pub(crate) struct Servers {
    /// The PostgreSQL database
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,

    /// The schema that holds the outbox
    #[arg(
        long,
        global = true,
        env = "SENDOFF_SCHEMA",
        default_value = "sendoff",
        value_name = "NAME"
    )]
    pub(crate) schema: String,

    /// The deadline of each call to the database [default: 15s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,

    /// The RabbitMQ broker
    #[arg(long, global = true, env = "AMQP_URL", hide_env_values = true, value_name = "URL")]
    amqp_url: Option<String>,

    /// The NATS server
    #[arg(long, global = true, env = "NATS_URL", hide_env_values = true, value_name = "URL")]
    nats_url: Option<String>,

    /// Use only this one, where several could be meant
    #[arg(long, global = true, env = "SENDOFF_BROKER", value_name = "KIND")]
    broker: Option<Kind>,

    /// RabbitMQ's topic exchange, or NATS's stream and subject prefix
    #[arg(
        long,
        global = true,
        env = "SENDOFF_EXCHANGE",
        default_value = "sendoff",
        value_name = "NAME"
    )]
    exchange: String,

    /// The authorities to trust for the broker's TLS, in PEM
    #[arg(long, global = true, env = "SENDOFF_BROKER_CA_FILE", value_name = "FILE")]
    broker_ca_file: Option<PathBuf>,

    /// What the messages of `relay` and `replay` look like
    #[arg(long, global = true, default_value = "envelope")]
    format: FormatName,

    /// The `source` of each CloudEvent, such as /orders
    #[arg(long, global = true, value_name = "URI")]
    source: Option<String>,

    /// The Redis that holds claims, for `doctor`
    #[arg(long, global = true, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    redis_url: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    Rabbitmq,
    Nats,
    Postgres,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Envelope,
    Cloudevents,
    Bare,
}

impl Servers {
    /// A store whose schema may be missing.
    pub(crate) async fn connect(&self) -> Result<Postgres, sendoff::Error> {
        // clap's own error for a missing flag does not name its variable.
        let missing = || {
            sendoff::Error::Config(
                "there is no database; pass --database-url, or set DATABASE_URL".into(),
            )
        };
        let builder =
            Postgres::builder(given(&self.database_url).ok_or_else(missing)?).schema(&self.schema);
        self.timeout.into_iter().fold(builder, |it, timeout| it.timeout(timeout)).connect().await
    }

    pub(crate) async fn store(&self) -> Outcome<Postgres> {
        let store = self.connect().await?;
        store.check_schema().await?;
        Ok(store)
    }

    pub(crate) async fn operator(&self) -> Outcome<Operator> {
        self.operator_of(&self.store().await?)
    }

    /// Brokers are connected to when a command needs them.
    pub(crate) fn operator_of(&self, store: &Postgres) -> Outcome<Operator> {
        let mut operator = Operator::new(store);
        if let Some(rabbitmq) = self.rabbitmq()? {
            operator = operator.broker(&rabbitmq.connect_lazily()?);
        }
        if let Some(nats) = self.nats()? {
            operator = operator.broker(&nats.connect_lazily()?);
        }
        Ok(operator)
    }

    pub(crate) fn group(&self, name: &str) -> Group {
        let transport =
            self.broker.and_then(|kind| Some(kind.to_possible_value()?.get_name().to_owned()));
        Group { name: name.to_owned(), transport }
    }

    pub(crate) fn rabbitmq(&self) -> Outcome<Option<RabbitMqBuilder>> {
        let Some(url) = self.url(Kind::Rabbitmq, &self.amqp_url) else { return Ok(None) };
        let builder = RabbitMq::builder(url).exchange(&self.exchange).format(self.format()?);
        Ok(Some(self.broker_ca_file.iter().fold(builder, RabbitMqBuilder::ca_file)))
    }

    pub(crate) fn nats(&self) -> Outcome<Option<NatsBuilder>> {
        let Some(url) = self.url(Kind::Nats, &self.nats_url) else { return Ok(None) };
        let builder = Nats::builder(url).prefix(&self.exchange).format(self.format()?);
        Ok(Some(self.broker_ca_file.iter().fold(builder, NatsBuilder::ca_file)))
    }

    pub(crate) fn redis(&self) -> Option<sendoff::redis::RedisClaimerBuilder> {
        let url = given(&self.redis_url)?;
        let ca_file = self.broker_ca_file.iter().filter(|_| url.starts_with("rediss"));
        Some(ca_file.fold(sendoff::redis::RedisClaimer::builder(url), |it, file| it.ca_file(file)))
    }

    fn url<'a>(&self, kind: Kind, url: &'a Option<String>) -> Option<&'a str> {
        given(url).filter(|_| self.broker.is_none_or(|wanted| wanted == kind))
    }

    fn format(&self) -> Outcome<Format> {
        Ok(match self.format {
            FormatName::Envelope => Format::Envelope,
            FormatName::Bare => Format::Bare,
            FormatName::Cloudevents => {
                let source =
                    given(&self.source).ok_or("CloudEvents need a --source, such as /orders")?;
                Format::CloudEvents { source: source.to_owned() }
            }
        })
    }
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}
