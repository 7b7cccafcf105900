use std::{ops::RangeInclusive, time::Duration};

use metadata::Location;
use tokio::runtime::Handle;
use transport_tcp::TcpConfig;

use crate::{Admission, PeerAddress, Protocols, Secret, TrustedNetworks};

/// The settings of an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineConfig {
    /// Where the peer port is bound. Default: a free port on 127.0.0.1.
    pub listen: PeerAddress,
    /// The host that peers are told. Default: that of `listen`; for a wildcard, the address by which
    /// this host reaches its master or metadata store, or else its main one.
    pub advertised_host: Option<String>,
    /// Whether the host of `listen` is only what the node was called. One that other hosts could not
    /// reach, or that this one cannot bind, is then [replaced](Self::settle). Default: false.
    pub is_host_provisional: bool,
    /// Whether an address that the node chooses is to be IPv6. Default: false.
    pub prefers_ipv6: bool,
    /// How long to wait for a metadata store or a master that has yet to start. Default: 0.
    pub start_timeout: Duration,
    /// The name to claim in the metadata store. By default, and always with `P2PHANDSHAKE`, a
    /// node's name is the `host:port` of its peer port.
    pub name: Option<String>,
    /// Where names are looked up. Default: `P2PHANDSHAKE`, which needs no store.
    pub metadata: Location,
    /// The cluster id, leases and timeouts of the metadata store.
    pub directory: metadata::Config,
    /// The transports to use. Default: `auto`.
    pub protocols: Protocols,
    /// How long any operation may go without progress. Default: 10 s.
    pub timeout: Duration,
    /// The TCP data port, on the host of `listen`. Default: 0, for a free one.
    pub tcp_port: u16,
    /// Where the peer port and the data port are taken from when they are 0. Default: the
    /// system's choice.
    pub free_ports: Option<RangeInclusive<u16>>,
    /// The port of a peer whose `P2PHANDSHAKE` name has none. Default: 12001, as in Mooncake.
    pub default_peer_port: u16,
    /// The most TCP connections to one peer. Default: one per CPU, from 2 to 8.
    pub tcp_connections: usize,
    /// The runtime for the first TCP connection to each peer, which carries all of a light load. A
    /// [`LeadRuntime`](crate::LeadRuntime) spares each batch two wake-ups. It must keep
    /// running. Default: the same as for the others.
    pub tcp_lead_runtime: Option<Handle>,
    /// The cluster secret, which peers, an HTTP metadata server and a store's master must share.
    /// Default: none.
    pub secret: Option<Secret>,
    /// Whose hosts may call where there is no secret, and the port is not on loopback. Default: the
    /// private ranges and this host's own subnets.
    pub trusted_networks: TrustedNetworks,
    /// The settings of the RDMA transport. Its timeout is replaced by the one above.
    #[cfg(feature = "rdma")]
    pub rdma: crate::RdmaConfig,
}

impl EngineConfig {
    /// Who may enter the node's ports.
    pub fn admission(&self) -> Admission {
        Admission::new(&self.secret, &self.trusted_networks)
    }

    /// Sets how long an RDMA path may be silent, and raises `timeout` if that would cut it short.
    #[cfg(feature = "rdma")]
    pub fn set_rdma_path_timeout(&mut self, path_timeout: Duration) {
        self.rdma.path_timeout = path_timeout;
        self.timeout = self.timeout.max(self.rdma.least_timeout());
    }
}

impl Default for EngineConfig {
    fn default() -> Self {
        let tcp = TcpConfig::default();
        Self {
            listen: tcp.listen.into(),
            advertised_host: None,
            is_host_provisional: false,
            prefers_ipv6: false,
            start_timeout: Duration::ZERO,
            name: None,
            metadata: Location::default(),
            directory: metadata::Config::default(),
            protocols: Protocols::default(),
            timeout: tcp.timeout,
            tcp_port: 0,
            free_ports: None,
            default_peer_port: 12001,
            tcp_connections: tcp.connections_per_link,
            tcp_lead_runtime: None,
            secret: None,
            trusted_networks: TrustedNetworks::default(),
            #[cfg(feature = "rdma")]
            rdma: crate::RdmaConfig::default(),
        }
    }
}
