//! A Redis URL, which may name several hosts, or sentinels.

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

pub(crate) const URL_FORM: &str = "the Redis URL must look like redis://:password@host:6379/0 or \
    redis+sentinel://:password@host:26379,other:26379/master/0, with any @ / ? # or % in the \
    password percent-encoded";

#[derive(Clone)]
pub(crate) struct Address {
    /// Each with the login and database of the server that holds the data.
    pub(crate) hosts: Vec<ConnectionInfo>,
    /// Set if the hosts are sentinels.
    pub(crate) sentinel: Option<Sentinel>,
}

#[derive(Clone)]
pub(crate) struct Sentinel {
    pub(crate) master: String,
    pub(crate) login: RedisConnectionInfo,
}

impl Address {
    pub(crate) fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (authority, mut tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let (mut scheme, mut sentinel) = (scheme, None);
        if let Some(plain) = scheme.strip_suffix("+sentinel") {
            let (path, query) = tail.strip_prefix('/')?.split_once('?').unwrap_or((&tail[1..], ""));
            let (master, database) = path.split_at(path.find('/').unwrap_or(path.len()));
            let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let mut login = RedisConnectionInfo::default();
            for option in query.split('&').filter(|option| !option.is_empty()) {
                login = match option.split_once('=')? {
                    ("sentinel_username", name) => login.set_username(decoded(name)),
                    ("sentinel_password", password) => login.set_password(decoded(password)),
                    _ => return None,
                };
            }
            let master = Some(decoded(master)).filter(|name| !name.is_empty())?;
            (scheme, tail, sentinel) = (plain, database, Some(Sentinel { master, login }));
        }
        let host = |host: &str| {
            let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
            let port = if sentinel.is_some() && !has_port { ":26379" } else { "" };
            format!("{scheme}://{login}{host}{port}{tail}").into_connection_info().ok()
        };
        Some(Self { hosts: hosts.split(',').map(host).collect::<Option<_>>()?, sentinel })
    }

    /// The first host's settings, at the place that a sentinel has named.
    pub(crate) fn master_at(&self, master_host: String, master_port: u16) -> ConnectionInfo {
        let mut addr = self.hosts[0].addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut addr
        {
            (*host, *port) = (master_host, master_port);
        }
        self.hosts[0].clone().set_addr(addr)
    }
}
