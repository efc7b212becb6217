use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use lapin::{
    Channel, Connection, ConnectionProperties, DefaultConnectionBuilder, ErrorKind,
    options::BasicConsumeOptions,
    tcp::OwnedTLSConfig,
    types::ShortString,
    uri::{AMQPScheme, AMQPUri},
};
use sendoff_outbox::{
    Error,
    internal::{Probe, ensure, lock, within},
};

/// A connection that goes silent is noticed after two of these.
const HEARTBEAT_SECONDS: u16 = 10;

const URL_FORM: &str = "the RabbitMQ URL must look like amqp://user:password@host:5672/vhost, with any \
                        @ / ? # or % in the password percent-encoded";

/// One connection, made when it is first needed and again after it fails.
pub(crate) struct Link {
    /// The nodes of a cluster, or one server.
    uris: Vec<AMQPUri>,
    /// In PEM, trusted beside the system's.
    authorities: Option<String>,
    purpose: &'static str,
    pub(crate) timeout: Duration,
    /// The server's name for errors, without credentials.
    pub(crate) server: String,
    pub(crate) reachable: Probe,
    current: Mutex<Option<Arc<Connection>>>,
    /// How often a connection was begun, which picks the node.
    connecting: tokio::sync::Mutex<usize>,
}

impl Link {
    pub(crate) fn new(
        url: &str,
        ca_file: Option<&Path>,
        purpose: &'static str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let uris = split(url).map(|url| parse(url, timeout)).collect::<Result<Vec<_>, _>>()?;
        let uri = &uris[0];
        ensure(
            uris.iter().all(|it| it.scheme == uri.scheme),
            "the URLs must all be amqp:// or all amqps://",
        )?;
        let authorities = match uri.scheme {
            AMQPScheme::AMQP => {
                ensure(ca_file.is_none(), "a CA file needs an amqps:// URL").map(|()| None)?
            }
            #[cfg(feature = "tls")]
            AMQPScheme::AMQPS => sendoff_outbox::tls::checked_ca(ca_file)?,
            #[cfg(not(feature = "tls"))]
            AMQPScheme::AMQPS => return Err(sendoff_outbox::internal::tls_is_off()),
        };
        let address = |it: &AMQPUri| format!("{}:{}", it.authority.host, it.authority.port);
        Ok(Self {
            server: format!(
                "RabbitMQ at {}",
                Vec::from_iter(uris.iter().map(address)).join(" or ")
            ),
            uris,
            authorities,
            purpose,
            timeout,
            reachable: Probe::default(),
            current: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
        })
    }

    /// Gives calls on this link their deadline, and notes whether the server was there.
    pub(crate) async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = within(self.timeout, &self.server, call).await;
        match &result {
            Err(error @ (Error::Unreachable { .. } | Error::Config(_))) => {
                self.reachable.fail(error);
                // A blocked connection is alive, and a new one would only be blocked too.
                lock(&self.current).take_if(|connection| !connection.status().blocked());
            }
            _ => self.reachable.pass(),
        }
        result
    }

    /// [`call`](Self::call), for one of the client's own.
    pub(crate) async fn run<T>(
        &self,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T, Error> {
        self.call(async { call.await.map_err(|error| self.error(error)) }).await
    }

    /// [`run`](Self::run), with `None` if what the call names is not there. Its channel is then closed.
    pub(crate) async fn find<T>(
        &self,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<Option<T>, Error> {
        let is_missing = |error: &lapin::Error| matches!(error.kind(), ErrorKind::ProtocolError(refusal) if refusal.get_id() == 404);
        self.run(async {
            call.await.map(Some).or_else(|it| if is_missing(&it) { Ok(None) } else { Err(it) })
        })
        .await
    }

    pub(crate) async fn channel(&self) -> Result<Channel, Error> {
        self.connection().await?.create_channel().await.map_err(|error| self.error(error))
    }

    /// Whether a memory or disk alarm keeps the broker from reading this connection.
    pub(crate) fn is_blocked(&self) -> bool {
        self.connected().is_some_and(|connection| connection.status().blocked())
    }

    fn connected(&self) -> Option<Arc<Connection>> {
        lock(&self.current).clone().filter(|connection| connection.status().connected())
    }

    async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let mut tries = self.connecting.lock().await;
        if let Some(connection) = self.connected() {
            return Ok(connection);
        }
        let last_try = *tries + self.uris.len();
        loop {
            let uri = &self.uris[*tries % self.uris.len()];
            // Counted first, so that a node which uses up the deadline is not the first next time.
            *tries += 1;
            // A silent node must leave time for the others.
            let share = self.timeout / self.uris.len() as u32;
            match within(share, &self.server, self.connect(uri)).await {
                Err(Error::Unreachable { .. }) if *tries < last_try => {}
                result => return result,
            }
        }
    }

    async fn connect(&self, uri: &AMQPUri) -> Result<Arc<Connection>, Error> {
        let properties = ConnectionProperties::default().with_connection_name(self.purpose.into());
        let tls = OwnedTLSConfig { identity: None, cert_chain: self.authorities.clone() };
        let builder = DefaultConnectionBuilder::new().map_err(|error| self.error(error))?;
        let builder =
            builder.with_uri(uri.clone()).with_properties(properties).with_tls_config(tls);
        let connection = builder.connect().await;
        let connection = Arc::new(connection.map_err(|error| match error.kind() {
            // ACCESS_REFUSED and NOT_ALLOWED.
            ErrorKind::ProtocolError(refusal) if matches!(refusal.get_id(), 403 | 530) => {
                Error::Config(format!(
                    "{} refused the login: {}; check the URL's user, password and vhost",
                    self.server,
                    refusal.get_message(),
                ))
            }
            _ => Error::unreachable(&self.server, error),
        })?);
        *lock(&self.current) = Some(connection.clone());
        Ok(connection)
    }

    pub(crate) fn error(&self, error: lapin::Error) -> Error {
        if error.is_amqp_soft_error() {
            Error::backend(&self.server, error)
        } else {
            Error::unreachable(&self.server, error)
        }
    }
}

/// In a task of its own: if the client's call is dropped, its consumer and channel stay for good,
/// with messages that nobody reads.
pub(crate) async fn consume(
    channel: &Channel,
    queue: &ShortString,
    options: BasicConsumeOptions,
) -> lapin::Result<lapin::Consumer> {
    let (channel, queue) = (channel.clone(), queue.clone());
    let call =
        async move { channel.basic_consume(queue, "".into(), options, <_>::default()).await };
    tokio::spawn(call).await.map_err(std::io::Error::other)?
}

/// At the commas that a scheme follows, since a password may hold others.
fn split(urls: &str) -> impl Iterator<Item = &str> {
    let is_between = move |&(at, _): &(usize, &str)| {
        ["amqp://", "amqps://"].iter().any(|it| urls[at + 1..].trim_start().starts_with(it))
    };
    let ends = urls.match_indices(',').filter(is_between).map(|(at, _)| at).chain([urls.len()]);
    ends.scan(0, |start, end| Some(urls[std::mem::replace(start, end + 1)..end].trim()))
}

fn parse(url: &str, timeout: Duration) -> Result<AMQPUri, Error> {
    let mut uri: AMQPUri = url.parse().map_err(|_| Error::Config(URL_FORM.to_owned()))?;
    ensure(!uri.vhost.contains('@'), URL_FORM)?;
    // A URL that ends in a slash names the empty vhost, which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    uri.query.connection_timeout.get_or_insert(timeout.as_millis().try_into().unwrap_or(u64::MAX));
    Ok(uri)
}
