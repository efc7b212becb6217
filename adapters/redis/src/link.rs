use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, ErrorKind, InfoDict, RedisError, aio::MultiplexedConnection,
};
use sendoff_outbox::Error;

/// How to reach one server.
pub(crate) struct Link {
    client: Client,
    timeout: Duration,
    /// The server's name for errors, without credentials.
    pub(crate) server: String,
}

impl Link {
    pub(crate) fn new(url: &str, timeout: Duration) -> Result<Self, Error> {
        let client = Client::open(url.trim()).map_err(|_| {
            let form = "the Redis URL must look like redis://:password@host:6379/0, with any \
                        @ / ? # or % in the password percent-encoded";
            Error::Config(form.to_owned())
        })?;
        let server = format!("Redis at {}", client.get_connection_info().addr());
        Ok(Self { client, timeout, server })
    }

    pub(crate) async fn connect(&self) -> Result<MultiplexedConnection, RedisError> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(self.timeout))
            .set_response_timeout(Some(self.timeout));
        self.client.get_multiplexed_async_connection_with_config(&config).await
    }

    /// The first connection, which shows a wrong URL, and warns of a server that evicts claims.
    pub(crate) async fn connect_and_inspect(&self) -> Result<MultiplexedConnection, Error> {
        let mut connection = self.connect().await.map_err(|error| self.error(error))?;
        redis::cmd("PING").exec_async(&mut connection).await.map_err(|error| self.error(error))?;
        // A hosted server may not allow INFO.
        if let Ok(info) =
            redis::cmd("INFO").arg("memory").query_async::<InfoDict>(&mut connection).await
            && info.get::<u64>("maxmemory").is_some_and(|limit| limit > 0)
            && let Some(policy) =
                info.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction")
        {
            tracing::warn!(
                policy,
                "Redis may evict claims, and duplicates then run again; use `noeviction`"
            );
        }
        Ok(connection)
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
