use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sendoff::{
    BoxError, Format,
    nats::{Nats, NatsBuilder},
    rabbitmq::{RabbitMq, RabbitMqBuilder},
};

#[derive(Args)]
pub(crate) struct BrokerArgs {
    /// The RabbitMQ broker
    #[arg(long, env = "AMQP_URL", hide_env_values = true, value_name = "URL")]
    amqp_url: Option<String>,

    /// The NATS server
    #[arg(long, env = "NATS_URL", hide_env_values = true, value_name = "URL")]
    nats_url: Option<String>,

    /// Which broker to use, when both URLs are set
    #[arg(long, env = "SENDOFF_BROKER", value_name = "KIND")]
    broker: Option<Kind>,

    /// RabbitMQ's topic exchange, or NATS's stream and subject prefix
    #[arg(long, env = "SENDOFF_EXCHANGE", default_value = "sendoff", value_name = "NAME")]
    exchange: String,

    /// The authorities to trust for the broker's TLS, in PEM
    #[arg(long, env = "SENDOFF_BROKER_CA_FILE", value_name = "FILE")]
    broker_ca_file: Option<PathBuf>,

    /// What published messages look like
    #[arg(long, default_value = "envelope")]
    format: FormatName,

    /// The `source` of each CloudEvent, such as /orders
    #[arg(long, value_name = "URI", required_if_eq("format", "cloudevents"))]
    source: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    Rabbitmq,
    Nats,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Envelope,
    Cloudevents,
    Bare,
}

pub(crate) enum Broker {
    RabbitMq(RabbitMq),
    Nats(Nats),
}

impl BrokerArgs {
    pub(crate) fn url(&self) -> Result<(Kind, &str), &'static str> {
        let urls = [(Kind::Rabbitmq, &self.amqp_url), (Kind::Nats, &self.nats_url)];
        let mut given = urls.into_iter().filter_map(|(kind, url)| {
            let is_wanted = self.broker.is_none_or(|wanted| wanted == kind);
            Some((kind, url.as_deref().filter(|url| is_wanted && !url.is_empty())?))
        });
        match (given.next(), given.next()) {
            (Some(url), None) => Ok(url),
            (None, _) => {
                Err("pass --amqp-url, or set AMQP_URL; or pass --nats-url, or set NATS_URL")
            }
            _ => {
                Err("there are URLs of two brokers; choose with --broker rabbitmq or --broker nats")
            }
        }
    }

    /// A broker that cannot be reached is waited for.
    pub(crate) async fn connect(&self, (kind, url): (Kind, &str)) -> Result<Broker, BoxError> {
        let format = match self.format {
            FormatName::Envelope => Format::Envelope,
            FormatName::Bare => Format::Bare,
            FormatName::Cloudevents => {
                Format::CloudEvents { source: self.source.clone().unwrap_or_default() }
            }
        };
        let ca_file = self.broker_ca_file.iter();
        Ok(match kind {
            Kind::Rabbitmq => {
                let builder = RabbitMq::builder(url).exchange(&self.exchange).format(format);
                Broker::RabbitMq(
                    ca_file.fold(builder, RabbitMqBuilder::ca_file).connect_or_wait().await?,
                )
            }
            Kind::Nats => {
                let builder = Nats::builder(url).prefix(&self.exchange).format(format);
                Broker::Nats(ca_file.fold(builder, NatsBuilder::ca_file).connect_or_wait().await?)
            }
        })
    }
}
