use std::{
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::Duration,
};

use te_net::{TrustedNetworks, auth::Secret};
use tokio::runtime::Handle;
use transport_core::{Error, Result};

/// The settings of a [`TcpTransport`](crate::TcpTransport).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TcpConfig {
    /// The data port. For a wildcard no host is advertised, and peers use that of the peer port.
    /// Default: a free port on 127.0.0.1.
    pub listen: SocketAddr,
    /// The most connections that a link opens, from 1 to 64. Default: one per CPU, from 2 to 8.
    pub connections_per_link: usize,
    /// How long a connection may have work and make no progress. Default: 10 s.
    pub timeout: Duration,
    /// The runtime for the first connection to each peer, which carries all of a light load. One
    /// that the submitting thread drives itself spares each batch two wake-ups. It must keep
    /// running. Default: the same as for the others.
    pub lead_runtime: Option<Handle>,
    /// What both ends of every connection must prove that they have. Default: none.
    pub secret: Option<Secret>,
    /// Whose hosts may call where there is no secret, and the port is not on loopback. Default: the
    /// private ranges and this host's own subnets.
    pub trusted_networks: TrustedNetworks,
}

impl TcpConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        let problem = if !(1..=64).contains(&self.connections_per_link) {
            format!(
                "a link has 1 to 64 connections, not {}",
                self.connections_per_link
            )
        } else if self.timeout.is_zero() {
            "the TCP timeout cannot be zero".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

impl Default for TcpConfig {
    fn default() -> Self {
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            connections_per_link: cpus.clamp(2, 8),
            timeout: Duration::from_secs(10),
            lead_runtime: None,
            secret: None,
            trusted_networks: TrustedNetworks::default(),
        }
    }
}
