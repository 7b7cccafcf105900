//! KV events: tells cache-aware routers which keys the store holds, in Mooncake's format.

mod format;
mod subscriber;
pub(crate) mod zmtp;

use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use te_net::{Admission, Listener, PortSpec};

pub use self::subscriber::KvEventCounts;
pub(crate) use self::subscriber::Shared;
use crate::server::Server;
use crate::{Config, Error};

const EVENTS_PORT: PortSpec = PortSpec {
    name: "the port for KV events",
    max_connections: 256,
};

pub(crate) struct Port {
    listener: Listener,
    pub(crate) shared: Arc<Shared>,
}

impl Port {
    pub(crate) async fn bind(config: &Config) -> Result<Option<Self>, Error> {
        let Some(settings) = config.kv_events.clone() else {
            return Ok(None);
        };
        let cannot_listen = |cause| Error::Listen {
            address: settings.address.clone(),
            cause,
        };
        let admission = Admission::new(&config.secret, &config.trusted_networks);
        let listener = Listener::bind(EVENTS_PORT, &settings.address, admission).await;
        // Routers cannot prove a secret, so they are always judged by where they are.
        let listener = listener.map_err(cannot_listen)?.ignoring_secret();
        let address = listener.local_addr().map_err(cannot_listen)?;
        if !settings.is_public && !address.ip().to_canonical().is_loopback() {
            tracing::warn!(%address, "the KV events tell the trusted networks every tenant's keys");
        }
        let shared = Arc::new(Shared {
            address,
            counts: Mutex::default(),
            settings,
            turn: tokio::sync::Mutex::default(),
        });
        Ok(Some(Self { listener, shared }))
    }
}

/// Serves the subscribers of one term, if there is a port. Dropping this future disconnects them.
///
/// A standby, which has no `server`, hangs up on them, so that they try again and find the leader.
pub(crate) async fn serve(port: Option<&Port>, server: Option<&Arc<Server>>) -> Infallible {
    let Some(Port { listener, shared }) = port else {
        return pending().await;
    };
    let server = server.map_or_else(Weak::new, Arc::downgrade);
    let serve = |stream, caller| subscriber::serve(stream, caller, server.clone(), shared.clone());
    listener.serve(serve).await
}
