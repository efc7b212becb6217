//! Stands in for the connector in a build without TLS.

use sendoff_outbox::{Error, internal::tls_is_off};
pub(crate) use tokio_postgres::NoTls as Connector;
use tokio_postgres::config::SslMode;

use crate::url::TlsOptions;

pub(crate) fn connector(mode: SslMode, _: &TlsOptions) -> Result<Connector, Error> {
    if mode == SslMode::Require { Err(tls_is_off()) } else { Ok(Connector) }
}
