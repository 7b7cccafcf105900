//! Waiting for a node's servers, and learning from them which network the cluster is on.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::future::select_ok;
use metadata::{Directory, MasterAddress};
use tokio::time::timeout;

use super::host;
use crate::{EngineConfig, Error, PeerAddress, Result, TransferError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How the other clients of a node's servers can reach its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServerRoute {
    /// It has no server.
    Unknown,
    /// Its servers serve only this host.
    Loopback,
    Through(IpAddr),
}

pub(super) async fn find(
    config: &EngineConfig,
    master: Option<&MasterAddress>,
) -> Result<ServerRoute> {
    let by_master = async {
        match master {
            Some(master) => to_master(config, master).await,
            None => Ok(ServerRoute::Unknown),
        }
    };
    // Whatever a metadata store listens on, only a master's clients have a use for its nodes.
    let routes = tokio::try_join!(by_master, to_metadata_store(config))?;
    Ok(match routes {
        (ServerRoute::Unknown, route) | (route, _) => route,
    })
}

async fn to_master(config: &EngineConfig, master: &MasterAddress) -> Result<ServerRoute> {
    let attempt = || async {
        let leader = (master.resolve().await).map_err(|it| (it.is_permanent(), it.to_string()))?;
        let (own, server) = (call(&leader).await).map_err(|cause| (false, cause.to_string()))?;
        // A master has one listener, so any other on its port is a stranger's.
        let is_private = || te_net::listeners(server.port()).any(|ip| ip == server.ip());
        Ok(match server.ip().is_loopback() && is_private() {
            true => ServerRoute::Loopback,
            false => through(own, server, config.prefers_ipv6),
        })
    };
    let found = te_net::wait_for(
        format!("the master at {master}"),
        config.start_timeout,
        attempt,
        |(is_permanent, reason)| (!is_permanent).then(|| reason.clone()),
    );
    found.await.map_err(|(_, reason)| Error::NoMaster {
        address: master.to_string(),
        reason,
    })
}

async fn to_metadata_store(config: &EngineConfig) -> Result<ServerRoute> {
    let location = &config.metadata.clone().with_secret(config.secret.clone());
    let servers = location.servers();
    if servers.is_empty() {
        return Ok(ServerRoute::Unknown);
    }
    te_net::wait_for(
        format!("the metadata store {location}"),
        config.start_timeout,
        || Directory::connect(location, config.directory.clone()),
        |error| match error {
            metadata::Error::Unavailable { reason, .. } => Some(reason.clone()),
            _ => None,
        },
    )
    .await?;
    let first = select_ok(servers.iter().map(|server| Box::pin(call(server)))).await;
    let failure = |cause| TransferError::io(format!("find the way to {location}"), cause);
    let ((own, server), _) = first.map_err(failure)?;
    // A redis listens everywhere by default, which is no reason to open an engine's memory.
    Ok(match own.is_loopback() && is_named_by_loopback(config) {
        true => ServerRoute::Loopback,
        false => through(own, server, config.prefers_ipv6),
    })
}

/// Whether it has a loopback address, and no name but such an address.
fn is_named_by_loopback(config: &EngineConfig) -> bool {
    let is_loopback = |it: &PeerAddress| it.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let named = (config.name.as_deref()).map(|name| PeerAddress::with_default_port(name, 0));
    is_loopback(&config.listen) && named.is_none_or(|it| it.as_ref().is_ok_and(is_loopback))
}

/// Connects to `server`, and hangs up. Gives this end and the other.
async fn call(server: &str) -> io::Result<(IpAddr, SocketAddr)> {
    let stream = timeout(CONNECT_TIMEOUT, te_net::connect(server)).await??;
    let (own, server) = (stream.local_addr()?, stream.peer_addr()?);
    let server = SocketAddr::new(server.ip().to_canonical(), server.port());
    Ok((own.ip().to_canonical(), server))
}

fn through(own: IpAddr, server: SocketAddr, prefers_ipv6: bool) -> ServerRoute {
    let ip = match own.is_loopback() {
        false if own.is_ipv4() && prefers_ipv6 => host::main_address(true),
        false => Some(own),
        // A server on this host may serve others too.
        true => te_net::listeners(server.port()).find_map(|ip| match ip {
            _ if ip.is_unspecified() => host::main_address(prefers_ipv6),
            _ => (!ip.is_loopback()).then_some(ip),
        }),
    };
    ip.map_or(ServerRoute::Loopback, ServerRoute::Through)
}
