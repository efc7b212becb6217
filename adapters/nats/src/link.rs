use std::{panic::AssertUnwindSafe, path::Path, time::Duration};

use async_nats::{
    ConnectErrorKind, ConnectOptions, ServerAddr,
    jetstream::{Context, ContextBuilder},
    rustls::ClientConfig,
};
use futures_util::FutureExt;
use percent_encoding::percent_decode_str;
use sendoff_outbox::{
    BoxError, Check, Error,
    internal::{Probe, ensure, printable, within},
    tls,
};
use serde_json::Value;
use tokio::sync::OnceCell;

const URL_FORM: &str = "the NATS URL must look like nats://user:password@host:4222, with any \
                        @ / ? # , or % in the password percent-encoded";
/// A connection that goes silent is replaced after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const NOT_FOUND: u64 = 404;

/// One client, made when it is first needed. From then on it reconnects by itself.
pub(crate) struct Link {
    servers: Vec<ServerAddr>,
    /// `None` if the process has no crypto provider.
    tls: Option<ClientConfig>,
    requires_tls: bool,
    pub(crate) timeout: Duration,
    /// The server's name for errors, without credentials.
    pub(crate) server: String,
    reachable: Probe,
    context: OnceCell<Context>,
}

impl Link {
    pub(crate) fn new(url: &str, ca_file: Option<&Path>, timeout: Duration) -> Result<Self, Error> {
        // Without a scheme, a password could pass for a host, and be named in errors.
        ensure(url.contains("://"), URL_FORM)?;
        let servers: Result<Vec<ServerAddr>, _> =
            url.split(',').map(|it| it.trim().parse()).collect();
        let servers = servers.map_err(|_| Error::Config(URL_FORM.to_owned()))?;
        let requires_tls = ca_file.is_some() || servers.iter().any(ServerAddr::tls_required);
        let tls = match tls::provider() {
            Ok(_) => Some(
                tls::builder()?.with_root_certificates(tls::roots(ca_file)?).with_no_client_auth(),
            ),
            Err(error) if requires_tls => return Err(error),
            Err(_) => None,
        };
        Ok(Self {
            server: format!("NATS at {}:{}", servers[0].host(), servers[0].port()),
            servers,
            tls,
            requires_tls,
            timeout,
            reachable: Probe::default(),
            context: OnceCell::new(),
        })
    }

    pub(crate) async fn prepare(&self) -> Result<(), Error> {
        self.call(|_| async { Ok(()) }).await
    }

    /// Gives calls on this link their deadline, and notes whether the server was there.
    pub(crate) async fn call<'a, T, F: Future<Output = Result<T, Error>>>(
        &'a self,
        call: impl FnOnce(&'a Context) -> F,
    ) -> Result<T, Error> {
        let call = async { call(self.context.get_or_try_init(|| self.connect()).await?).await };
        let result = within(self.timeout, &self.server, call).await;
        match &result {
            Err(error @ Error::Unreachable { .. }) => self.reachable.fail(error),
            _ => self.reachable.pass(),
        }
        result
    }

    /// [`call`](Self::call), for one of the client's own.
    pub(crate) async fn run<'a, T, E: Into<BoxError>, F: Future<Output = Result<T, E>>>(
        &'a self,
        call: impl FnOnce(&'a Context) -> F,
    ) -> Result<T, Error> {
        self.call(|context| async { call(context).await.map_err(|error| self.unreachable(error)) })
            .await
    }

    /// Hands something to the client, which only waits while its queue is full.
    pub(crate) async fn send<T>(
        &self,
        send: impl Future<Output = Result<T, impl Into<BoxError>>>,
    ) -> Result<T, Error> {
        within(self.timeout, &self.server, async { send.await.map_err(|it| self.unreachable(it)) })
            .await
    }

    /// A request of JetStream's API, or `None` if what it names is not there. It is untyped so that an
    /// update keeps the settings that this client does not know.
    pub(crate) async fn request(
        &self,
        subject: String,
        body: Option<&Value>,
    ) -> Result<Option<Value>, Error> {
        let (subject, body) =
            (format!("$JS.API.{subject}"), body.map(Value::to_string).unwrap_or_default());
        let answer =
            self.run(|context| async { context.client().request(subject, body.into()).await });
        let answer: Value = serde_json::from_slice(&answer.await?.payload)
            .map_err(|error| Error::backend(&self.server, error))?;
        let error = &answer["error"];
        match error["code"].as_u64() {
            None => Ok(Some(answer)),
            Some(NOT_FOUND) => Ok(None),
            Some(_) => Err(Error::backend(
                &self.server,
                printable(error["description"].as_str().unwrap_or("an error")),
            )),
        }
    }

    pub(crate) fn unreachable(&self, error: impl Into<BoxError>) -> Error {
        Error::unreachable(&self.server, error)
    }

    pub(crate) fn health(&self) -> Check {
        self.reachable.check("nats_ready", None)
    }

    async fn connect(&self) -> Result<Context, Error> {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options = match (self.servers[0].username(), self.servers[0].password()) {
            (Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(decoded(user), decoded(password))
            }
            (Some(token), None) => ConnectOptions::with_token(decoded(token)),
            (None, _) => ConnectOptions::new(),
        };
        let options =
            (self.tls.clone().into_iter().fold(options, ConnectOptions::tls_client_config))
                .name("sendoff")
                .ping_interval(PING_INTERVAL)
                .connection_timeout(self.timeout / 2)
                .request_timeout(Some(self.timeout));
        let options =
            if self.requires_tls { options.require_tls(true) } else { options.tls_optional() };
        // The client panics if the server asks for TLS and there is no provider.
        let connected = AssertUnwindSafe(options.connect(&self.servers[..])).catch_unwind().await;
        let panicked =
            |_| tls::provider().err().unwrap_or_else(|| self.unreachable("the client panicked"));
        let client = connected.map_err(panicked)?.map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                Error::Config(format!(
                    "{} refused the login; check the URL's user and password",
                    self.server
                ))
            }
            _ => self.unreachable(error),
        })?;
        if !client.server_info().jetstream {
            return Err(Error::Config(format!(
                "{} has no JetStream; start it with `-js`",
                self.server
            )));
        }
        Ok(ContextBuilder::new().timeout(self.timeout).build(client))
    }
}
