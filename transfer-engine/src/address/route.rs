//! Waiting for a node's servers, and learning from them which network the cluster is on.

use std::{io, net::IpAddr, time::Duration};

use futures::future::select_ok;
use metadata::{Directory, MasterAddress};
use tokio::time::timeout;

use super::host;
use crate::{EngineConfig, Error, Result, TransferError};

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

/// How the other clients of a node's servers can reach its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// It has no server.
    Unknown,
    /// Its servers serve only this host.
    Loopback,
    Through(IpAddr),
}

pub(super) async fn find(config: &EngineConfig, master: Option<&MasterAddress>) -> Result<Route> {
    let by_master = async {
        match master {
            Some(master) => to_master(config, master).await,
            None => Ok(Route::Unknown),
        }
    };
    Ok(
        match tokio::try_join!(by_master, to_metadata_store(config))? {
            (Route::Through(ip), _) | (_, Route::Through(ip)) => Route::Through(ip),
            (Route::Unknown, route) | (route, _) => route,
        },
    )
}

async fn to_master(config: &EngineConfig, master: &MasterAddress) -> Result<Route> {
    let attempt = || async {
        let leader = (master.resolve().await).map_err(|it| (it.is_permanent(), it.to_string()))?;
        let route = call(&leader, config.prefers_ipv6).await;
        route.map_err(|cause| (false, cause.to_string()))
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

async fn to_metadata_store(config: &EngineConfig) -> Result<Route> {
    let location = &config.metadata.clone().with_secret(config.secret.clone());
    let servers = location.servers();
    if servers.is_empty() {
        return Ok(Route::Unknown);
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
    let calls = servers.iter();
    let first = select_ok(calls.map(|server| Box::pin(call(server, config.prefers_ipv6)))).await;
    let failure = |cause| TransferError::io(format!("find the way to {location}"), cause);
    Ok(first.map_err(failure)?.0)
}

/// Connects to `server`, and hangs up.
async fn call(server: &str, prefers_ipv6: bool) -> io::Result<Route> {
    let stream = timeout(CONNECT_PATIENCE, te_net::connect(server)).await??;
    let own = stream.local_addr()?.ip().to_canonical();
    let ip = match own.is_loopback() {
        false if own.is_ipv4() && prefers_ipv6 => host::main_address(true),
        false => Some(own),
        // A server on this host may serve others too.
        true => host::listeners(stream.peer_addr()?.port()).find_map(|ip| match ip {
            _ if ip.is_unspecified() => host::main_address(prefers_ipv6),
            _ => (!ip.is_loopback()).then_some(ip),
        }),
    };
    Ok(ip.map_or(Route::Loopback, Route::Through))
}
