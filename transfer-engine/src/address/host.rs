//! What this host knows of its own addresses. Nothing here sends a packet, but for DNS.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
};

use metadata::Location;

use crate::PeerAddress;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";

/// What a host name or an IP address is to this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HostKind {
    /// An address of one of its interfaces, or a name for that.
    Own,
    /// `localhost` or a loopback address.
    Loopback,
    /// A name that means loopback only here, as Debian makes the host's name mean 127.0.1.1.
    Alias,
    Wildcard,
    /// Another host's address, or a name for that.
    Foreign,
    Unresolved,
}

impl HostKind {
    pub(super) async fn of(address: &PeerAddress) -> Self {
        if address.is_wildcard() {
            return Self::Wildcard;
        } else if address.is_on_every_host() {
            return Self::Loopback;
        }
        let Ok(found) = tokio::net::lookup_host((address.host(), 0)).await else {
            return Self::Unresolved;
        };
        let own: Vec<_> = found.filter(|it| UdpSocket::bind(it).is_ok()).collect();
        match own.iter().any(|it| it.ip().is_loopback()) {
            true => Self::Alias,
            false if own.is_empty() => Self::Foreign,
            false => Self::Own,
        }
    }
}

/// The address to publish in `store` for a port that is bound to `wildcard`: the one by which this
/// host reaches the store, which need not be running, or else its main one.
pub async fn address_to_publish(wildcard: IpAddr, store: &Location) -> IpAddr {
    let source = |server| {
        let socket = UdpSocket::bind((wildcard, 0)).ok()?;
        socket.connect(server).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical()).filter(|ip| !ip.is_loopback())
    };
    for server in store.servers() {
        let found = tokio::net::lookup_host(server).await;
        if let Some(ip) = found.into_iter().flatten().find_map(source) {
            return ip;
        }
    }
    let main = main_address(wildcard.is_ipv6()).filter(|ip| wildcard.is_ipv6() || ip.is_ipv4());
    main.unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// The address by which other hosts most likely reach this one: that of the interface with the
/// default route, or else of the first that is up.
pub(super) fn main_address(prefers_ipv6: bool) -> Option<IpAddr> {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default = routes.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, _, _, _, _, _, _, "00000000", ..]).then(|| fields[0])
    });
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let usable =
        interfaces.filter(|it| it.is_oper_up() && !it.is_loopback() && !it.is_link_local());
    let best = usable.min_by_key(|it| {
        (
            it.ip().is_ipv6() != prefers_ipv6,
            Some(&*it.name) != default,
        )
    });
    best.map(|interface| interface.ip())
}

/// The addresses on which something listens on `port`.
pub(super) fn listeners(port: u16) -> impl Iterator<Item = IpAddr> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter();
    let sockets = tables.flat_map(File::open).flat_map(|table| {
        // Listeners come first, and a busy host has a great many other sockets.
        let lines = BufReader::new(table).lines().skip(1);
        lines.map_while(|line| read_listener(&line.ok()?))
    });
    sockets
        .filter(move |socket| socket.port() == port)
        .map(|socket| socket.ip().to_canonical())
}

/// An address is written as 32-bit words in the host's byte order.
fn read_listener(line: &str) -> Option<SocketAddr> {
    let [_, local, _, LISTENING, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (words, port) = local.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listeners_of_either_family_are_found() {
        for address in ["127.0.0.7:0", "[::1]:0"] {
            let listener = std::net::TcpListener::bind(address).unwrap();
            let bound = listener.local_addr().unwrap();
            assert!(listeners(bound.port()).any(|ip| ip == bound.ip()));
        }
    }
}
