use std::{net::SocketAddr, time::Duration};

use clap::ValueEnum;
use sendoff::{Relay, RelayBuilder, Start};

use crate::{Context, Outcome, probes, signal::stop_signal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Serve /livez, /readyz and /metrics here, such as 0.0.0.0:9464
    #[arg(long, env = "SENDOFF_LISTEN", value_name = "ADDRESS")]
    listen: Option<SocketAddr>,

    /// Replicas share a name; a relay of another name publishes every entry too [default: default]
    #[arg(long)]
    name: Option<String>,

    /// Where a relay of a new name begins; the first relay needs none
    #[arg(long, value_name = "WHERE")]
    start_at: Option<StartAt>,

    /// The most entries in one read, and unconfirmed at once [default: 1000]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,

    /// How often an entry may fail by its own fault before it is dead [default: 5]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,

    /// How long a crashed relay keeps the others standing by [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    lease: Option<Duration>,

    /// The pause between polls when idle [default: 300ms]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    poll_interval: Option<Duration>,

    /// How long published entries are kept, or `forever` [default: 72h]
    #[arg(long, value_name = "DURATION", value_parser = retention)]
    retention: Option<Retention>,

    /// Never publish this topic; may be repeated
    #[arg(long, value_name = "TOPIC")]
    journal_only: Vec<String>,

    /// Drop this topic's entries while no queue is bound to it; may be repeated
    #[arg(long, value_name = "TOPIC")]
    drop_unroutable: Vec<String>,

    /// Let this topic's entries share messages, which only sendoff's consumers can open; may be repeated
    #[arg(long, value_name = "TOPIC")]
    packed: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum StartAt {
    Beginning,
    Now,
}

#[derive(Clone, Copy)]
struct Retention(Option<Duration>);

fn retention(text: &str) -> Result<Retention, humantime::DurationError> {
    (text != "forever").then(|| humantime::parse_duration(text)).transpose().map(Retention)
}

pub(super) async fn run(Context { servers, telemetry, .. }: &Context, args: Args) -> Outcome {
    // A broker that cannot be reached is waited for.
    let relay = match (servers.rabbitmq()?, servers.nats()?) {
        (Some(broker), None) => {
            Relay::builder(&servers.store().await?, &broker.connect_or_wait().await?)
        }
        (None, Some(broker)) => {
            Relay::builder(&servers.store().await?, &broker.connect_or_wait().await?)
        }
        (None, None) => {
            return Err(
                "pass --amqp-url, or set AMQP_URL; or pass --nats-url, or set NATS_URL".into()
            );
        }
        _ => {
            return Err(
                "there are URLs of two brokers; choose with --broker rabbitmq or --broker nats"
                    .into(),
            );
        }
    };
    let address = args.listen;
    let relay = args.configure(relay).build().await?;
    probes::measure_health(relay.handle());
    if let Some(address) = address {
        let listener = probes::listen(address).await?;
        tracing::info!(address = %listener.local_addr()?, "serving /livez, /readyz and /metrics");
        let router = probes::router(relay.handle(), telemetry.registry.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
    }
    let stop = stop_signal()?;
    tracing::info!(schema = servers.schema, "relaying");
    relay.run_until(stop).await?;
    tracing::info!("stopped");
    Ok(())
}

impl Args {
    /// A flag that is absent leaves the library's default in place.
    fn configure(self, mut relay: RelayBuilder) -> RelayBuilder {
        let start = self.start_at.map(|start| match start {
            StartAt::Beginning => Start::Beginning,
            StartAt::Now => Start::Now,
        });
        relay = start.into_iter().fold(relay, RelayBuilder::start_at);
        relay = self.name.into_iter().fold(relay, RelayBuilder::name);
        relay = self.batch_size.into_iter().fold(relay, RelayBuilder::batch_size);
        relay = self.max_attempts.into_iter().fold(relay, RelayBuilder::max_attempts);
        relay = self.lease.into_iter().fold(relay, RelayBuilder::lease);
        relay = self.poll_interval.into_iter().fold(relay, RelayBuilder::poll_interval);
        relay = self.retention.into_iter().fold(relay, |relay, kept| relay.retention(kept.0));
        relay = self.journal_only.into_iter().fold(relay, RelayBuilder::journal_only);
        relay = self.packed.into_iter().fold(relay, RelayBuilder::packed);
        self.drop_unroutable.into_iter().fold(relay, RelayBuilder::drop_unroutable)
    }
}
