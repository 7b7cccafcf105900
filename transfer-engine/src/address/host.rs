//! What this host knows of its own addresses. Nothing here sends a packet, but for DNS.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, UdpSocket},
};

use metadata::Location;

use crate::PeerAddress;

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
