use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::Error;

/// Where a node listens: a host name or IP address, and a port.
///
/// It is written `host:port` or `[ipv6]:port`. As JSON it is Mooncake's `rpc_meta` record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerAddress {
    #[serde(rename = "ip_or_host_name")]
    host: String,
    #[serde(rename = "rpc_port")]
    port: u16,
}

impl PeerAddress {
    /// `port` on `host`. An IPv6 address is given without brackets.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self {
            host: host.into(),
            port,
        }
    }

    /// Like `parse`, but takes a host alone too, and then uses `port`.
    pub fn with_default_port(text: &str, port: u16) -> Result<Self, Error> {
        match parse_host(text) {
            Some(host) => Ok(Self::new(host, port)),
            None => text.parse(),
        }
    }

    /// The host name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether the host is `0.0.0.0` or `::`.
    pub fn is_wildcard(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    /// Whether the host is `localhost`, loopback or a wildcard, by which every host means itself.
    pub fn is_on_every_host(&self) -> bool {
        match self.ip() {
            Some(ip) => ip.is_loopback() || ip.is_unspecified(),
            None => self.host.eq_ignore_ascii_case("localhost"),
        }
    }

    /// What `name`, a `HOST` or `HOST:PORT` that is [on every host](Self::is_on_every_host), is to
    /// others when the node at `own_host` says it. `None` if it is the same to them.
    pub fn qualify(name: &str, own_host: &str) -> Option<String> {
        let named = Self::with_default_port(name, 0).ok()?;
        let own = Self::new(own_host, named.port);
        // Where all is on loopback, its addresses tell nodes apart.
        let is_exact = own.is_on_every_host() && named.ip().is_some_and(|ip| ip.is_loopback());
        (named.is_on_every_host() && !is_exact).then(|| match own.port {
            0 => own_host.to_owned(),
            _ => own.to_string(),
        })
    }

    fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
    }
}

impl From<SocketAddr> for PeerAddress {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().to_string(), address.port())
    }
}

impl FromStr for PeerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            Some(Self::new(parse_host(host)?, port.parse().ok()?))
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an address; write HOST:PORT, or [IPV6]:PORT"
            ))
        })
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

fn parse_host(text: &str) -> Option<&str> {
    let bracketed = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let bare = bracketed.unwrap_or(text);
    let is_name = !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_name || bare.parse::<Ipv6Addr>().is_ok()).then_some(bare)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_as_written() {
        for text in ["node-1.local:80", "127.0.0.1:0", "[::1]:65535"] {
            assert_eq!(text.parse::<PeerAddress>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "host",
            ":80",
            "host:",
            "host:65536",
            "a b:80",
            "[host]:80",
        ] {
            assert!(text.parse::<PeerAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_names_that_every_host_has_are_qualified() {
        for (name, own_host, expected) in [
            ("LocalHost:7", "192.0.2.1", Some("192.0.2.1:7")),
            ("127.0.0.1:7", "2001:db8::1", Some("[2001:db8::1]:7")),
            ("[::]", "alpha", Some("alpha")),
            ("0.0.0.0:7", "127.0.0.1", Some("127.0.0.1:7")),
            ("127.0.0.2:7", "127.0.0.1", None),
            ("alpha:7", "192.0.2.1", None),
            ("pool/decode", "192.0.2.1", None),
        ] {
            assert_eq!(PeerAddress::qualify(name, own_host).as_deref(), expected);
        }
    }

    #[test]
    fn a_host_alone_takes_the_default_port() {
        let full = |text| PeerAddress::with_default_port(text, 7).unwrap().to_string();
        assert_eq!(full("host"), "host:7");
        assert_eq!(full("host:8"), "host:8");
        assert_eq!(full("::1"), "[::1]:7");
        assert_eq!(full("[::1]"), "[::1]:7");
    }
}
