//! KV events: tells cache-aware routers which keys the store holds, in Mooncake's format.

mod format;
mod subscriber;
pub(crate) mod zmtp;

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use te_net::{Admission, Listener, PortSpec};

use crate::server::Server;
use crate::{Config, Error, KvEvents};

const EVENTS_PORT: PortSpec = PortSpec {
    name: "the port for KV events",
    max_connections: 256,
};

/// What a master has published since it started, summed over its subscribers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvEventCounts {
    /// The connections that are open now.
    pub subscribers: usize,
    /// The messages, including those with no event.
    pub published_batches: u64,
    /// The events in them.
    pub published_events: u64,
    /// The changes that subscribers lagged too far to get. They were told everything anew instead.
    pub dropped_events: u64,
    /// The events that were left out because no field could name their key.
    pub skipped_events: u64,
}

/// What the port, its connections and the master's handle share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) address: SocketAddr,
    pub(crate) counts: Mutex<KvEventCounts>,
    settings: KvEvents,
    /// Held to make a page, so that all subscribers together take no more time than one client.
    turn: tokio::sync::Mutex<()>,
}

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
        // Routers cannot prove a secret, so they are always judged by where they are.
        let admission = Admission::new(&None, &config.trusted_networks);
        let listener = Listener::bind(EVENTS_PORT, &settings.address, admission).await;
        let listener = listener.map_err(cannot_listen)?;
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
