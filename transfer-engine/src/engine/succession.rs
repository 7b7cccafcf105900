//! Passing a node's address and name to an engine in another process, with no call refused between.
//!
//! The two share the sockets of the peer port, and one accepts at a time. The successor is another
//! incarnation, so handles to its predecessor go stale as after any restart.

use std::{io, os::fd::OwnedFd, sync::Arc, time::Duration};

use te_net::Listener;
use tokio::time;
use tracing::warn;

use super::Engine;
use crate::{EngineConfig, Result, TransferError, peer_port::PEER_PORT};

const CLAIM_PAUSE: Duration = Duration::from_secs(1);

impl Engine {
    /// The listening sockets of the peer port, for a [successor](Self::start_as_successor).
    pub fn peer_sockets(&self) -> Result<Vec<OwnedFd>> {
        let sockets = self.0.server.sockets();
        Ok(sockets.map_err(|cause| TransferError::io("copy the peer port's sockets", cause))?)
    }

    /// Starts an engine on another's [sockets](Self::peer_sockets), whose port replaces that of
    /// [`listen`](EngineConfig::listen). It can register memory, but changes nothing for the other
    /// engine or its peers until it [takes over](Self::take_over).
    pub async fn start_as_successor(config: EngineConfig, sockets: Vec<OwnedFd>) -> Result<Self> {
        let mut listeners = sockets
            .into_iter()
            .map(|it| Listener::adopt(PEER_PORT, it.into(), config.admission()));
        let cannot = |cause| TransferError::io("take over the peer port", cause);
        let advertised = listeners
            .next()
            .unwrap_or(Err(io::ErrorKind::NotFound.into()));
        let engine = Self::start_on(advertised.map_err(cannot)?, &config).await?;
        for listener in listeners {
            let listener = listener.map_err(cannot)?;
            listener.set_accepting(false);
            engine.0.server.serve(listener, engine.0.node.clone());
        }
        Ok(engine)
    }

    /// Answers on the peer port from now on. The name is claimed in the background, for as long as
    /// that takes: a metadata store that is down must not end a node that has taken over.
    pub fn take_over(&self) {
        self.0.server.set_accepting(true);
        let (inner, stopped) = (Arc::downgrade(&self.0), self.0.server.stopped().clone());
        self.0
            .runtime
            .spawn(stopped.run_until_cancelled_owned(async move {
                while let Some(inner) = inner.upgrade()
                    && let Err(error) = inner.claim_name().await
                {
                    warn!(%error, "cannot claim the node's name; will try again");
                    drop(inner);
                    time::sleep(CLAIM_PAUSE).await;
                }
            }));
    }

    /// Leaves the peer port and the name's records to a successor. Links that are open go on.
    pub fn step_down(&self) {
        self.0.server.set_accepting(false);
        if let Some(claim) = self.0.claim.lock().take() {
            self.0.runtime.spawn(async move { claim.abandon().await });
        }
    }
}
