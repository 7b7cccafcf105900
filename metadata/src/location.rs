//! Connection strings.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use percent_encoding::percent_decode_str;
use te_net::auth::{Secret, Token};
use url::Url;

use crate::{
    Error, MemoryStore, MetadataStore, Result,
    store::{
        self,
        servers::{EtcdCluster, HttpEndpoint, RedisServer},
        tls::TlsFiles,
    },
};

const PEER_TO_PEER: &str = "P2PHANDSHAKE";
const REDIS_PORT: u16 = 6379;
const ETCD_PORT: u16 = 2379;
const FORMS: &str = "use P2PHANDSHAKE, redis://HOST:PORT, etcd://HOST:PORT, \
                     http://HOST:PORT/metadata or memory://NAME";
const BARE_HTTPS: &str = "an HTTP metadata server is reached without TLS; \
                          for etcd over TLS write etcd://https://HOST:PORT";

/// Where metadata is kept: a parsed connection string.
///
/// | String | Meaning |
/// |---|---|
/// | `P2PHANDSHAKE` (the default) | No store: peers are asked directly |
/// | `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]` | redis; percent-encode the user and password |
/// | `etcd://HOST[:PORT],…` or `HOST:PORT,…` | etcd; `;` separates members too |
/// | `rediss://…`, `etcd://https://HOST[:PORT],…` | The same over TLS; `?cacert=FILE&cert=FILE&key=FILE` may follow |
/// | `http://HOST[:PORT][/PATH]` | An HTTP metadata server; the path defaults to `/metadata` |
/// | `memory://NAME` | A store shared by all who name it in this process |
///
/// `Display` and `Debug` hide the password and the files.
#[derive(Clone, Default)]
pub struct Location(Kind);

#[derive(Clone, Default)]
enum Kind {
    #[default]
    PeerToPeer,
    Memory(String, MemoryStore),
    Redis(RedisServer),
    Etcd(EtcdCluster),
    Http(HttpEndpoint),
}

impl Location {
    /// Whether this is `P2PHANDSHAKE`, for which there is no [`Directory`](crate::Directory).
    pub fn is_peer_to_peer(&self) -> bool {
        matches!(self.0, Kind::PeerToPeer)
    }

    /// The `host:port` of each of the store's servers. A store in memory has none.
    pub fn servers(&self) -> Vec<String> {
        match &self.0 {
            Kind::PeerToPeer | Kind::Memory(..) => Vec::new(),
            Kind::Redis(server) => vec![format!("{}:{}", server.host, server.port)],
            Kind::Etcd(cluster) => cluster.members.clone(),
            Kind::Http(HttpEndpoint { url, .. }) => {
                let address = url.host_str().zip(url.port_or_known_default());
                Vec::from_iter(address.map(|(host, port)| format!("{host}:{port}")))
            }
        }
    }

    /// Replaces the redis user; empty means none. Other kinds of location are left as they are.
    #[must_use]
    pub fn with_redis_user(self, user: impl Into<String>) -> Self {
        self.change_redis(|server| server.user = non_empty(user.into()))
    }

    /// Replaces the redis password, which is taken as it is, not percent-decoded; empty means
    /// none. Other kinds of location are left as they are.
    #[must_use]
    pub fn with_redis_password(self, password: impl Into<String>) -> Self {
        self.change_redis(|server| server.password = non_empty(password.into()))
    }

    /// Replaces the redis database. Other kinds of location are left as they are.
    #[must_use]
    pub fn with_redis_database(self, database: u32) -> Self {
        self.change_redis(|server| server.database = database)
    }

    /// Replaces the cluster secret that an HTTP metadata server asks for. Other kinds of location
    /// are left as they are.
    #[must_use]
    pub fn with_secret(mut self, secret: Option<Secret>) -> Self {
        if let Kind::Http(endpoint) = &mut self.0 {
            endpoint.secret = secret;
        }
        self
    }

    /// Replaces the bearer token that an HTTP metadata server asks for. Other kinds of location are
    /// left as they are.
    #[must_use]
    pub fn with_token(mut self, token: Option<Token>) -> Self {
        if let Kind::Http(endpoint) = &mut self.0 {
            endpoint.token = token;
        }
        self
    }

    /// The store itself, with `timeout` as the limit on each call. It connects on first use.
    pub fn open(&self, timeout: Duration) -> Result<Arc<dyn MetadataStore>> {
        Ok(match &self.0 {
            Kind::Memory(_, store) => Arc::new(store.clone()),
            #[cfg(feature = "http")]
            Kind::Http(at) => Arc::new(store::HttpStore::new(at, self.to_string(), timeout)?),
            _ => self.open_for_coordination(timeout)?,
        })
    }

    /// As [`open`](Self::open), for the back ends that can hold an election.
    #[cfg_attr(
        not(any(feature = "etcd", feature = "redis")),
        expect(unused_variables, reason = "there is no such back end")
    )]
    pub(crate) fn open_for_coordination(
        &self,
        timeout: Duration,
    ) -> Result<Arc<dyn store::CoordinationStore>> {
        let name = self.to_string();
        match &self.0 {
            #[cfg(feature = "redis")]
            Kind::Redis(server) => Ok(Arc::new(store::RedisStore::new(server, name, timeout))),
            #[cfg(feature = "etcd")]
            Kind::Etcd(cluster) => Ok(Arc::new(store::EtcdStore::new(cluster, name, timeout))),
            // Parsing has refused the back ends that are not compiled in.
            _ => Err(Error::NoStore),
        }
    }

    pub(crate) fn is_etcd(&self) -> bool {
        matches!(self.0, Kind::Etcd(_))
    }

    fn change_redis(mut self, change: impl FnOnce(&mut RedisServer)) -> Self {
        if let Kind::Redis(server) = &mut self.0 {
            change(server);
        }
        self
    }
}

impl From<MemoryStore> for Location {
    fn from(store: MemoryStore) -> Self {
        Self(Kind::Memory(String::new(), store))
    }
}

/// Errors quote no part of the string that could be a misplaced password.
impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let kind = match text.split_once("://") {
            None if text.eq_ignore_ascii_case(PEER_TO_PEER) => Kind::PeerToPeer,
            None => parse_etcd(text, None)
                .map_err(|_| invalid(format!("it has no scheme and is not HOST:PORT; {FORMS}")))?,
            Some((scheme, rest)) => match scheme.to_ascii_lowercase().as_str() {
                "redis" => parse_redis(text, false)?,
                "rediss" => parse_redis(text, true)?,
                "etcd" => parse_etcd(rest, Some(ETCD_PORT))?,
                "http" => parse_http(text)?,
                "memory" if rest.is_empty() => return Err(invalid("memory:// needs a name")),
                "memory" => Kind::Memory(rest.to_owned(), MemoryStore::named(rest)),
                "https" => return Err(invalid(BARE_HTTPS)),
                other if other.chars().all(char::is_alphanumeric) => {
                    return Err(invalid(format!("unknown scheme {other:?}; {FORMS}")));
                }
                _ => return Err(invalid(format!("unknown scheme; {FORMS}"))),
            },
        };
        let feature = match kind {
            Kind::Redis(_) if !cfg!(feature = "redis") => "redis",
            Kind::Etcd(_) if !cfg!(feature = "etcd") => "etcd",
            Kind::Http(_) if !cfg!(feature = "http") => "http",
            Kind::Redis(RedisServer { tls: Some(_), .. })
            | Kind::Etcd(EtcdCluster { tls: Some(_), .. })
                if !cfg!(feature = "tls") =>
            {
                "tls"
            }
            _ => return Ok(Self(kind)),
        };
        Err(Error::NotCompiledIn { feature })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::PeerToPeer => f.write_str(PEER_TO_PEER),
            Kind::Memory(name, _) => write!(f, "memory://{}", name.escape_debug()),
            Kind::Etcd(EtcdCluster { members, tls }) => match tls {
                Some(_) => write!(f, "etcd://https://{}", members.join(",https://")),
                None => write!(f, "etcd://{}", members.join(",")),
            },
            Kind::Http(endpoint) => write!(f, "{}", endpoint.url),
            Kind::Redis(server) => {
                f.write_str(if server.tls.is_some() {
                    "rediss://"
                } else {
                    "redis://"
                })?;
                // `redis://SECRET@host` is how redis-cli takes a password, so a lone user is hidden.
                match (server.user.as_deref(), &server.password) {
                    (None, None) => {}
                    (Some(_), None) => f.write_str("***@")?,
                    (user, Some(_)) => write!(f, "{}:***@", user.unwrap_or("").escape_debug())?,
                }
                write!(f, "{}:{}", server.host, server.port)?;
                match server.database {
                    0 => Ok(()),
                    database => write!(f, "/{database}"),
                }
            }
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Location({self})")
    }
}

fn parse_redis(text: &str, is_tls: bool) -> Result<Kind> {
    let (text, files) = split_files(text)?;
    let malformed = |what: &dyn fmt::Display| {
        invalid(format!(
            "{what}; write redis://USER:PASSWORD@HOST:PORT/DATABASE, \
             with any of / ? # % in the password percent-encoded"
        ))
    };
    let decode = |part| match percent_decode_str(part).decode_utf8() {
        Ok(part) => Ok(non_empty(part.into_owned())),
        Err(_) => Err(malformed(&"the user or password is not UTF-8")),
    };
    let url = Url::parse(text).map_err(|error| malformed(&error))?;
    if url.fragment().is_some() {
        return Err(malformed(&"it has a #"));
    }
    let host = url.host_str().ok_or_else(|| malformed(&"it has no host"))?;
    let database = match url.path().trim_matches('/') {
        "" => Ok(0),
        number => number.parse(),
    };
    Ok(Kind::Redis(RedisServer {
        host: host.to_owned(),
        port: url.port().unwrap_or(REDIS_PORT),
        user: decode(url.username())?,
        password: decode(url.password().unwrap_or(""))?,
        database: database.map_err(|_| malformed(&"the database is not a number"))?,
        tls: choose_tls(is_tls, files, "rediss://")?,
    }))
}

fn parse_etcd(text: &str, default_port: Option<u16>) -> Result<Kind> {
    let (list, files) = split_files(text)?;
    if list.contains('@') {
        return Err(invalid("etcd:// takes no user or password"));
    }
    let members = list.split([',', ';']).map(str::trim);
    let (members, uses_tls): (Vec<_>, Vec<_>) = members
        .filter(|member| !member.is_empty())
        .zip(1..)
        .map(|(member, position): (_, u32)| {
            parse_etcd_member(member, default_port)
                .ok_or_else(|| invalid(format!("etcd member {position} is not HOST:PORT")))
        })
        .collect::<Result<_>>()?;
    let Some(&is_tls) = uses_tls.first() else {
        return Err(invalid("etcd:// needs at least one HOST:PORT"));
    };
    if uses_tls.contains(&!is_tls) {
        return Err(invalid(
            "write https:// before every member of etcd, or before none",
        ));
    }
    let tls = choose_tls(is_tls, files, "https:// before each member")?;
    Ok(Kind::Etcd(EtcdCluster { members, tls }))
}

/// Its `host:port`, and whether it is reached over TLS.
fn parse_etcd_member(member: &str, default_port: Option<u16>) -> Option<(String, bool)> {
    let member = member.strip_prefix("etcd://").unwrap_or(member);
    let (scheme, member) = member.split_once("://").unwrap_or(("http", member));
    let is_tls = match scheme.to_ascii_lowercase().as_str() {
        "http" => false,
        "https" => true,
        _ => return None,
    };
    let url = Url::parse(&format!("etcd://{member}")).ok()?;
    let (host, port) = (url.host_str()?, url.port().or(default_port)?);
    let nothing_else = matches!(&url[url::Position::BeforePath..], "" | "/");
    nothing_else.then(|| (format!("{host}:{port}"), is_tls))
}

fn split_files(text: &str) -> Result<(&str, Option<TlsFiles>)> {
    Ok(match text.split_once('?') {
        Some((address, query)) => (address, Some(TlsFiles::parse(query).map_err(invalid)?)),
        None => (text, None),
    })
}

fn choose_tls(is_tls: bool, files: Option<TlsFiles>, spelling: &str) -> Result<Option<TlsFiles>> {
    match (is_tls, files) {
        (false, Some(_)) => Err(invalid(format!(
            "it names certificates, but would be reached in plain text; write {spelling}"
        ))),
        (_, files) => Ok(is_tls.then(|| files.unwrap_or_default())),
    }
}

fn parse_http(text: &str) -> Result<Kind> {
    if text.contains(['@', '?', '#']) {
        return Err(invalid("http:// takes no user, password or query"));
    }
    let mut url = Url::parse(text)
        .map_err(|error| invalid(format!("{error}; write http://HOST:PORT/metadata")))?;
    if url.path() == "/" {
        url.set_path("/metadata");
    }
    Ok(Kind::Http(HttpEndpoint {
        url,
        secret: None,
        token: None,
    }))
}

fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::InvalidLocation {
        reason: reason.into(),
    }
}
