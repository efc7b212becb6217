//! Connection strings as libpq and sqlx read them, which is more than tokio-postgres does.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use sendoff_outbox::{
    Error,
    internal::{describe, ensure},
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};

const URL_FORM: &str = "the PostgreSQL URL must look like postgres://user:password@host:5432/database, \
                        with any @ / ? or % in the password percent-encoded";

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verify {
    #[default]
    Nothing,
    Authority,
    AuthorityAndHost,
}

#[derive(Debug, Default)]
pub(crate) struct TlsOptions {
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub(crate) verify: Verify,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
}

pub(crate) fn parse(url: &str) -> Result<(Config, TlsOptions), Error> {
    let (mut tls, mut mode, mut uses_system_roots) = (TlsOptions::default(), None, false);
    let url = without_options(url.trim(), |name, value| {
        match &*name.replace('-', "") {
            "sslmode" => mode = Some(value.to_lowercase()),
            "sslrootcert" | "sslca" if value == "system" => uses_system_roots = true,
            "sslrootcert" | "sslca" => tls.ca_file = Some(value.into()),
            "sslcert" => tls.certificate = Some(value.into()),
            "sslkey" => tls.key = Some(value.into()),
            // These speak to the application's own driver, with which the URL is shared.
            "statementcachecapacity" | "pgbouncer" => {}
            _ => return false,
        }
        true
    });
    let mut config = config(&url)?;
    let with_ca = if tls.ca_file.is_some() { Verify::Authority } else { Verify::Nothing };
    let (mode, verify) = match mode.as_deref() {
        Some("disable") => (SslMode::Disable, Verify::Nothing),
        Some("verify-full") => (SslMode::Require, Verify::AuthorityAndHost),
        // Any host can get a certificate from the system's authorities, so its name must count.
        _ if uses_system_roots => (SslMode::Require, Verify::AuthorityAndHost),
        Some("verify-ca") if tls.ca_file.is_none() => (SslMode::Require, Verify::AuthorityAndHost),
        Some("require" | "verify-ca") => (SslMode::Require, with_ca),
        None | Some("allow" | "prefer") => (SslMode::Prefer, with_ca),
        Some(_) => {
            let rule =
                "`sslmode` must be disable, allow, prefer, require, verify-ca or verify-full";
            return Err(Error::Config(rule.to_owned()));
        }
    };
    config.ssl_mode(mode);
    ensure(tls.certificate.is_some() == tls.key.is_some(), "`sslcert` and `sslkey` go together")?;
    Ok((config, TlsOptions { verify, ..tls }))
}

/// Removes the options that `take` takes.
fn without_options(url: &str, mut take: impl FnMut(&str, &str) -> bool) -> String {
    if !is_url(url) {
        let kept = url.split(' ').filter(|pair| {
            !pair.split_once('=').is_some_and(|(name, value)| take(name, value.trim_matches('\'')))
        });
        return kept.collect::<Vec<_>>().join(" ");
    }
    let Some((address, options)) = split_options(url) else { return url.to_owned() };
    let kept = options.split('&').filter(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        !pair.is_empty() && !take(name, &percent_decode_str(value).decode_utf8_lossy())
    });
    format!("{address}?{}", kept.collect::<Vec<_>>().join("&"))
}

fn is_url(text: &str) -> bool {
    text.starts_with("postgres://") || text.starts_with("postgresql://")
}

fn split_options(url: &str) -> Option<(&str, &str)> {
    let host = url.rfind('@').unwrap_or(0);
    let mark = host + url[host..].find('?')?;
    Some((&url[..mark], &url[mark + 1..]))
}

fn config(url: &str) -> Result<Config, Error> {
    let mut config: Config = url.parse().map_err(|error: tokio_postgres::Error| {
        // In anything but a URL's own options, what the parser quotes may be the password.
        let cause = split_options(url).filter(|_| is_url(url)).map(|_| describe(&error));
        Error::Config(
            cause.into_iter().fold(URL_FORM.to_owned(), |text, cause| format!("{text} ({cause})")),
        )
    })?;
    let has_stray_at = |host: &Host| matches!(host, Host::Tcp(name) if name.contains('@'));
    let has_host = config.get_hosts().len() + config.get_hostaddrs().len() > 0;
    ensure(has_host && !config.get_hosts().iter().any(has_stray_at), URL_FORM)?;
    // Of several hosts, the first may be a standby.
    if config.get_hosts().len().max(config.get_hostaddrs().len()) > 1 {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    Ok(config)
}
