use std::{path::Path, time::Duration};

use futures_util::future::select_ok;
use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, ErrorKind, InfoDict, RedisError, RedisResult,
    aio::MultiplexedConnection, cluster::ClusterClient, cluster_async::ClusterConnection,
};
use sendoff_consumer::Hazard;
use sendoff_outbox::{
    Error,
    internal::{ensure, tls_is_off},
};

use crate::address::{Address, URL_FORM};

/// How to reach one server, cluster, or master of sentinels.
#[derive(Clone)]
pub(crate) struct Link {
    address: Address,
    #[cfg(feature = "tls")]
    certificates: Option<redis::TlsCertificates>,
    timeout: Duration,
    /// The server's name for errors, without credentials.
    pub(crate) server: String,
}

pub(crate) enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Link {
    pub(crate) fn new(url: &str, ca_file: Option<&Path>, timeout: Duration) -> Result<Self, Error> {
        let url = url.trim();
        let wants_tls = url.starts_with("rediss");
        ensure(wants_tls || ca_file.is_none(), "a CA file needs a rediss:// URL")?;
        if wants_tls && cfg!(not(feature = "tls")) {
            return Err(tls_is_off());
        }
        let address = Address::parse(url).ok_or_else(|| Error::Config(URL_FORM.to_owned()))?;
        Ok(Self {
            server: format!("Redis at {}", address.hosts[0].addr()),
            #[cfg(feature = "tls")]
            certificates: (wants_tls
                .then(|| sendoff_outbox::tls::checked_ca(ca_file))
                .transpose()?)
            .flatten()
            .map(|pem| redis::TlsCertificates { client_tls: None, root_cert: Some(pem.into()) }),
            address,
            timeout,
        })
    }

    /// Tries each host in turn.
    pub(crate) async fn connect(&self) -> RedisResult<Connection> {
        let mut connection = self.connect_through(&self.address.hosts[0]).await;
        for host in &self.address.hosts[1..] {
            if connection.is_err() {
                connection = self.connect_through(host).await;
            }
        }
        connection
    }

    async fn connect_through(&self, host: &ConnectionInfo) -> RedisResult<Connection> {
        let mut server = self.open(self.locate(host).await?).await?;
        redis::cmd("PING").exec_async(&mut server).await?;
        // A hosted server may not allow INFO.
        let Ok(info) = redis::cmd("INFO").query_async::<InfoDict>(&mut server).await else {
            return Ok(Connection::Server(server));
        };
        let says = |name, value: &str| info.get::<String>(name).is_some_and(|it| it == value);
        if let Some(Hazard { problem, remedy }) = eviction(&info) {
            tracing::warn!("{problem}; {remedy}");
        }
        if says("cluster_enabled", "1") {
            self.open_cluster().await.map(Connection::Cluster)
        } else if says("role", "slave") {
            Err(std::io::Error::other("it is a replica, which takes no claims").into())
        } else {
            Ok(Connection::Server(server))
        }
    }

    /// Of the first host that answers. A cluster's nodes are taken to be set up alike.
    pub(crate) async fn hazards(&self) -> RedisResult<Vec<Hazard>> {
        let ask = async |host| {
            let mut server = self.open(self.locate(host).await?).await?;
            redis::cmd("INFO").query_async::<InfoDict>(&mut server).await
        };
        let (info, _) =
            select_ok(self.address.hosts.iter().map(|host| Box::pin(ask(host)))).await?;
        let forgets = (info.get::<u8>("aof_enabled") == Some(0)).then(|| Hazard {
            problem: "a restart of Redis loses recent claims, and duplicates then run again".into(),
            remedy: "set `appendonly yes`".into(),
        });
        Ok(eviction(&info).into_iter().chain(forgets).collect())
    }

    /// The host itself, or the master that it names if it is a sentinel.
    async fn locate(&self, host: &ConnectionInfo) -> RedisResult<ConnectionInfo> {
        let Some(sentinel) = &self.address.sentinel else { return Ok(host.clone()) };
        let mut connection =
            self.open(host.clone().set_redis_settings(sentinel.login.clone())).await?;
        let mut ask = redis::cmd("SENTINEL");
        match ask
            .arg("get-master-addr-by-name")
            .arg(&sentinel.master)
            .query_async(&mut connection)
            .await?
        {
            Some((host, port)) => Ok(self.address.master_at(host, port)),
            None => {
                Err((ErrorKind::InvalidClientConfig, "the sentinel knows no such master").into())
            }
        }
    }

    async fn open(&self, host: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(self.timeout))
            .set_response_timeout(Some(self.timeout));
        self.client(host)?.get_multiplexed_async_connection_with_config(&config).await
    }

    fn client(&self, host: ConnectionInfo) -> RedisResult<Client> {
        #[cfg(feature = "tls")]
        if let Some(certificates) = &self.certificates {
            return Client::build_with_tls(host, certificates.clone());
        }
        Client::open(host)
    }

    async fn open_cluster(&self) -> RedisResult<ClusterConnection> {
        let builder = ClusterClient::builder(self.address.hosts.clone())
            .connection_timeout(self.timeout)
            .response_timeout(self.timeout)
            .overall_response_timeout(Some(self.timeout));
        #[cfg(feature = "tls")]
        let builder = self.certificates.clone().into_iter().fold(builder, |it, all| it.certs(all));
        builder.build()?.get_async_connection().await
    }

    pub(crate) fn error(&self, error: RedisError) -> Error {
        if error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH") {
            Error::Config(format!(
                "{} refused the login; check the URL's user and password",
                self.server
            ))
        } else if error.is_io_error() {
            Error::unreachable(&self.server, error)
        } else {
            Error::backend(&self.server, error)
        }
    }
}

fn eviction(info: &InfoDict) -> Option<Hazard> {
    let policy = info.get::<String>("maxmemory_policy").filter(|it| it != "noeviction")?;
    Some(Hazard {
        problem: format!("Redis may evict claims under `{policy}`, and duplicates then run again"),
        remedy: "set `maxmemory-policy noeviction`".into(),
    })
}
