use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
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
    fn a_host_alone_takes_the_default_port() {
        let full = |text| PeerAddress::with_default_port(text, 7).unwrap().to_string();
        assert_eq!(full("host"), "host:7");
        assert_eq!(full("host:8"), "host:8");
        assert_eq!(full("::1"), "[::1]:7");
        assert_eq!(full("[::1]"), "[::1]:7");
    }
}
