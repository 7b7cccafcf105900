//! Choosing the address that a node binds, and the one that it tells its peers.

mod host;
mod route;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use metadata::MasterAddress;
use te_net::Listener;
use tokio::time::timeout;
use tracing::info;

pub use self::host::address_to_publish;
use self::{host::HostKind, route::ServerRoute};
use crate::{EngineConfig, PeerAddress, Result, peer_port, ports};

/// How long a call to this node's own address has to come back through a NAT.
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);

impl EngineConfig {
    /// Waits for the metadata store, and for the `master` of a store that the node is to join, up to
    /// [`start_timeout`](Self::start_timeout). Then settles a host that is
    /// [provisional](Self::is_host_provisional). [`Engine::start`](crate::Engine::start) does this
    /// too, with no master.
    ///
    /// A store finds its nodes by address. So with a master, a name that every host has, such as
    /// `localhost:7`, becomes this host's own, unless the servers are called on loopback too.
    pub async fn settle(&mut self, master: Option<&MasterAddress>) -> Result<()> {
        let route = route::find(self, master).await?;
        if std::mem::take(&mut self.is_host_provisional) {
            self.settle_host(route).await;
        }
        if self.listen.is_wildcard() && self.advertised_host.is_none() {
            let ip = match route {
                ServerRoute::Through(ip) => Some(ip),
                ServerRoute::Loopback => None,
                ServerRoute::Unknown => host::main_address(self.listen.host().contains(':')),
            };
            self.advertised_host = Some(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string());
        }
        if let (Some(master), Some(name)) = (master, &self.name) {
            let mut servers = self
                .metadata
                .servers()
                .into_iter()
                .chain([master.to_string()]);
            let is_local = |server: String| {
                server
                    .parse()
                    .is_ok_and(|it: PeerAddress| it.is_on_every_host())
            };
            let is_wildcard =
                PeerAddress::with_default_port(name, 0).is_ok_and(|it| it.is_wildcard());
            if is_wildcard || !servers.all(is_local) {
                self.name = PeerAddress::qualify(name, self.host()).or(self.name.take());
            }
        }
        Ok(())
    }

    /// The host that peers are told, once it is settled.
    pub fn host(&self) -> &str {
        (self.advertised_host.as_deref()).unwrap_or(self.listen.host())
    }

    /// Binds the port of `listen`, or a free one, on `host`.
    pub(crate) async fn bind_peer_port(&self, host: &str) -> Result<Listener> {
        let bind = |port| peer_port::bind(PeerAddress::new(host, port), self.admission());
        Ok(ports::bind(self.listen.port(), self.free_ports.as_ref(), bind).await?)
    }

    async fn settle_host(&mut self, mut route: ServerRoute) {
        let (given, port) = (self.listen.host().to_owned(), self.listen.port());
        let kind = HostKind::of(&self.listen).await;
        // With no metadata store, peers have nothing but the name.
        let is_meant_for_peers = self.advertised_host.take().is_some()
            || kind == HostKind::Foreign
                && (self.metadata.is_peer_to_peer()
                    || route != ServerRoute::Loopback && self.echoes().await);
        if is_meant_for_peers {
            route = ServerRoute::Unknown;
        }
        let (bound, advertised) = choose(&given, kind, route, port != 0, self.prefers_ipv6);
        (self.listen, self.advertised_host) = (PeerAddress::new(bound, port), advertised);
        if self.listen.host() != given {
            info!("peers are told to reach {given} at {}", self.host());
        }
    }

    /// Whether calls to the host of `listen`, which is not this one, are forwarded here.
    async fn echoes(&self) -> bool {
        let host = self.listen.host();
        let any = wildcard_for(host, self.prefers_ipv6);
        let Ok(listener) = self.bind_peer_port(&any).await else {
            return false;
        };
        let echo = async {
            let _call = te_net::connect((host, listener.local_addr()?.port())).await?;
            std::io::Result::Ok(listener.accept().await)
        };
        matches!(timeout(ECHO_TIMEOUT, echo).await, Ok(Ok(_)))
    }
}

/// The host to bind for the `given` one, and the host to advertise if that is another.
fn choose(
    given: &str,
    kind: HostKind,
    route: ServerRoute,
    is_port_fixed: bool,
    prefers_ipv6: bool,
) -> (String, Option<String>) {
    let everywhere = |host: String| (wildcard_for(&host, prefers_ipv6), Some(host));
    match (kind, route) {
        (HostKind::Own, _)
        | (HostKind::Loopback | HostKind::Alias, ServerRoute::Loopback)
        | (HostKind::Loopback | HostKind::Wildcard, ServerRoute::Unknown) => {
            (given.to_owned(), None)
        }
        (_, ServerRoute::Loopback) => (Ipv4Addr::LOCALHOST.to_string(), None),
        (_, ServerRoute::Unknown) => everywhere(given.to_owned()),
        // Whoever fixed the port may call it by the given name.
        (_, ServerRoute::Through(ip)) if is_port_fixed || kind == HostKind::Wildcard => {
            everywhere(ip.to_string())
        }
        (_, ServerRoute::Through(ip)) => (ip.to_string(), None),
    }
}

/// The wildcard that answers calls to `host`.
fn wildcard_for(host: &str, prefers_ipv6: bool) -> String {
    match host.parse().map_or(prefers_ipv6, |ip: IpAddr| ip.is_ipv6()) {
        true => Ipv6Addr::UNSPECIFIED.to_string(),
        false => Ipv4Addr::UNSPECIFIED.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_on_loopback_binds_nothing_else_unless_it_is_told_to() {
        for (given, kind, bound) in [
            ("localhost", HostKind::Loopback, "localhost"),
            ("alpha", HostKind::Alias, "alpha"),
            ("::", HostKind::Wildcard, "127.0.0.1"),
            ("192.0.2.1", HostKind::Foreign, "127.0.0.1"),
            ("nowhere", HostKind::Unresolved, "127.0.0.1"),
        ] {
            for is_port_fixed in [false, true] {
                let chosen = choose(given, kind, ServerRoute::Loopback, is_port_fixed, false);
                assert_eq!(chosen, (bound.to_owned(), None));
            }
        }
    }

    #[test]
    fn a_wildcard_is_of_the_family_that_is_advertised() {
        let route = ServerRoute::Through("2001:db8::1".parse().unwrap());
        let (bound, advertised) = choose("0.0.0.0", HostKind::Wildcard, route, false, false);
        assert_eq!(
            (&*bound, advertised.as_deref()),
            ("::", Some("2001:db8::1"))
        );
    }
}
