//! The steps of opening a store that come before its client.

use std::io;
use std::time::{Duration, Instant};

use te_metrics::Exporter;
use tokio::net::TcpListener;
use transfer_engine::{Engine, EngineConfig, Error, PeerAddress, Result, TransferError, metadata};

use super::config::{EmbeddedConfig, OpenError};
use super::name::{NameClaim, SegmentName};
use crate::AttachInfo;

/// That of `mooncake_client`.
const DEFAULT_NODE_PORT: u16 = 50052;
/// A node answers before it has joined its store, which it tries for this long.
const NODE_JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// An engine, and the name of its segment as the user knows it.
type Named = (Engine, String, Option<NameClaim>);

pub(super) async fn engine(config: &EmbeddedConfig) -> Result<Named> {
    let under_own_name = |engine: Engine| (engine.clone(), engine.name().to_owned(), None);
    let mut own = config.engine.clone();
    // The client explains an address that cannot be understood.
    own.settle(config.master.parse().ok().as_ref()).await?;
    if let Some(shared) = &config.shared_engine {
        if own.listen.is_on_every_host() || !shared.local_addr().ip().is_loopback() {
            return Ok(under_own_name(shared.clone()));
        }
        tracing::info!("the shared engine is on loopback, so the store starts its own");
    }
    let named = PeerAddress::with_default_port(&config.name, 0).ok();
    let Some(named) = named.filter(|_| config.node.is_none() && config.shared_engine.is_none())
    else {
        return Engine::start(own).await.map(under_own_name);
    };
    if named.port() == 0 {
        return engine_with_any_port(config, own, named.host()).await;
    }
    // One that lends nothing must not keep the name from one that does.
    let claim = match config.donor.capacity {
        0 => None,
        _ => claim(config, &listed(config, &own, &config.name))?,
    };
    if claim.is_some() || config.donor.capacity == 0 {
        return Ok((Engine::start(own).await?, config.name.clone(), claim));
    }
    let (engine, name, claim) = engine_with_any_port(config, own, named.host()).await?;
    tracing::warn!("another store of this host is {named}, so this one is {name}");
    Ok((engine, name, claim))
}

async fn engine_with_any_port(
    config: &EmbeddedConfig,
    own: EngineConfig,
    host: &str,
) -> Result<Named> {
    // At random, so that a name seldom passes from one store to the next.
    let mut ports = Vec::from_iter(config.name_ports.clone());
    fastrand::shuffle(&mut ports);
    for port in ports {
        let name = PeerAddress::new(host, port).to_string();
        let listed = listed(config, &own, &name);
        // The master knows a node by its address too, so no name may be that of a listener.
        let bound = TcpListener::bind((own.listen.host(), port)).await;
        if bound.is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse) {
            continue;
        }
        let claim @ Some(_) = claim(config, &listed)? else {
            continue;
        };
        // In a metadata store, peers open the engine by its segment's name.
        let mut own = own.clone();
        let is_renamed = own.name.is_none() && !own.metadata.is_peer_to_peer();
        own.name = own.name.or(is_renamed.then_some(listed));
        match Engine::start(own).await {
            Err(Error::Metadata(metadata::Error::NameTaken { .. })) if is_renamed => {}
            engine => return Ok((engine?, name, claim)),
        }
    }
    let (least, most) = (config.name_ports.start(), config.name_ports.end());
    let reason = format!(
        "no port from {least} to {most} is free for the segment's name; widen the range of \
         MC_STORE_CLIENT_MIN_PORT and MC_STORE_CLIENT_MAX_PORT"
    );
    Err(TransferError::Invalid(reason).into())
}

fn listed(config: &EmbeddedConfig, own: &EngineConfig, name: &str) -> String {
    SegmentName::new(name.into(), PeerAddress::new(own.host(), 0), &config.master).own()
}

fn claim(config: &EmbeddedConfig, listed: &str) -> Result<Option<NameClaim>, TransferError> {
    let claim = NameClaim::take(&config.master, listed);
    claim.map_err(|cause| TransferError::io(format!("claim the name {listed}"), cause))
}

/// Asks the `kvferry node` at `address` for its store, and waits `timeout` for it to start.
pub(super) async fn attach(
    engine: &Engine,
    address: &str,
    timeout: Duration,
) -> Result<AttachInfo, OpenError> {
    let address = PeerAddress::with_default_port(address, DEFAULT_NODE_PORT)
        .map_err(|error| OpenError::Setting(format!("server_address: {error}")))?;
    let unanswered = |error: Error| OpenError::Node(error.to_string());
    let absence = |error: &Error| match error {
        Error::Transfer(TransferError::Unreachable { reason, .. }) => Some(reason.clone()),
        _ => None,
    };
    let open = || engine.open_at(&address);
    let node = te_net::wait_for(format!("the node at {address}"), timeout, open, absence);
    let (node, started) = (node.await.map_err(unanswered)?, Instant::now());
    loop {
        match AttachInfo::fetch(&node).await.map_err(unanswered)? {
            Some(info) if info.master.is_empty() => {
                return Err(OpenError::Setting(format!(
                    "the node at {address} does not name its master, since that address holds a \
                     password; give the cluster a secret, with KVFERRY_SECRET_FILE"
                )));
            }
            Some(info) => return Ok(info),
            None if started.elapsed() < NODE_JOIN_TIMEOUT => tokio::time::sleep(RETRY_PAUSE).await,
            None => {
                let reason =
                    format!("{address} is no `kvferry node`, or has yet to join its master");
                return Err(OpenError::Node(reason));
            }
        }
    }
}

/// Serves on the engine's host. The ranks of a server share their settings, so one that finds
/// `port` taken uses any other, which Prometheus learns from the master.
pub(super) fn metrics(engine: &Engine, port: u16) -> Result<Exporter, OpenError> {
    let ip = engine.local_addr().ip();
    let serve = |port| te_metrics::serve_with((ip, port), engine.admission().clone());
    let exporter = serve(port).or_else(|error| {
        tracing::warn!(%error, "client_http_port cannot be had, so the metrics get another");
        serve(0)
    });
    exporter.map_err(|cause| OpenError::Setting(format!("cannot serve metrics: {cause}")))
}
