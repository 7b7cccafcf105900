//! What this node knows of one incarnation of a peer, and its links to it.

use std::{
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Instant,
};

use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};
use transport_core::{Link, Remote, Result, provider::Batch};

use super::regions::RemoteRegions;
use crate::{
    LinkToken, PeerAddress, Protocol, TransferError,
    node::Node,
    peer_port::Client,
    resolver::{PeerKey, Resolver},
};

/// What all the peers of an engine need of it.
#[derive(Debug)]
pub(crate) struct Shared {
    /// Weak, so that a handle to a peer does not keep the engine's ports open.
    pub(crate) node: Weak<Node>,
    pub(crate) resolver: Resolver,
    pub(crate) runtime: Handle,
    pub(crate) stopped: CancellationToken,
}

impl Shared {
    /// Gives `work` up when the engine stops.
    pub(super) async fn while_running<T>(
        &self,
        work: impl Future<Output = crate::Result<T>>,
    ) -> crate::Result<T> {
        let ended = self.stopped.run_until_cancelled(work).await;
        ended.unwrap_or(Err(TransferError::Closed.into()))
    }
}

#[derive(Debug)]
pub(super) struct PeerState {
    pub(super) name: String,
    pub(super) client: Client,
    /// Best first, and never empty.
    pub(super) transports: Vec<TransportLink>,
    /// This link takes only some batches. With it is the first transport that it is better than.
    same_host: Option<(Arc<dyn Link>, usize)>,
    pub(super) shared: Arc<Shared>,
    key: PeerKey,
    regions: RwLock<Arc<RemoteRegions>>,
    is_stale: AtomicBool,
    /// A caller was told of a failure, so the name may belong to a new incarnation by now.
    pub(super) has_failed: AtomicBool,
    /// When the last refresh began, and how it went. Held during one, so that callers share it.
    refreshed: tokio::sync::Mutex<(Instant, Result<()>)>,
    /// The transport in use, so that a change is logged once.
    logged_transport: AtomicUsize,
    logged_unregistered: Once,
}

#[derive(Debug)]
pub(super) struct TransportLink {
    pub(super) protocol: Protocol,
    pub(super) link: Arc<dyn Link>,
}

impl PeerState {
    /// Opens a link on each transport that both ends have.
    pub(super) fn new(
        shared: Arc<Shared>,
        key: PeerKey,
        client: Client,
        regions: Arc<RemoteRegions>,
        token: Option<LinkToken>,
    ) -> Result<Arc<Self>> {
        let node = shared.node.upgrade().ok_or(TransferError::Closed)?;
        let name = regions.descriptor.name.clone();
        let mut remote =
            Remote::new(regions.descriptor.clone()).with_handshake(Arc::new(client.clone()));
        remote.token = token;

        let (mut transports, mut same_host, mut first_lack) = (Vec::new(), None, None);
        for transport in &node.transports {
            let is_same_host = transport.protocol() == Protocol::Local;
            match transport.open(remote.clone()) {
                Ok(link) if is_same_host => same_host = Some((link, transports.len())),
                Err(lack) if is_same_host => debug!(peer = name, "{lack}"),
                Ok(link) => transports.push(TransportLink {
                    protocol: transport.protocol(),
                    link,
                }),
                Err(lack) if transports.is_empty() => first_lack = first_lack.or(Some(lack)),
                Err(_) => {}
            }
        }
        match (transports.first(), first_lack) {
            (None, lack) => return Err(lack.unwrap_or(TransferError::Closed)),
            (Some(best), Some(lack)) => info!(peer = name, "using {}, since {lack}", best.protocol),
            (Some(_), None) => {}
        }
        Ok(Arc::new(Self {
            name,
            client,
            transports,
            same_host,
            shared,
            key,
            refreshed: tokio::sync::Mutex::new((regions.asked, Ok(()))),
            regions: RwLock::new(regions),
            is_stale: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            logged_transport: AtomicUsize::new(0),
            logged_unregistered: Once::new(),
        }))
    }

    pub(super) fn with_token(&self, token: LinkToken) -> Result<Arc<Self>> {
        self.check_current()?;
        let (shared, key) = (self.shared.clone(), self.key.clone());
        Self::new(
            shared,
            key,
            self.client.clone(),
            self.regions(),
            Some(token),
        )
    }

    pub(super) fn regions(&self) -> Arc<RemoteRegions> {
        self.regions.read().clone()
    }

    /// The first transport from `first` on that is not known to be down, or else the last of all.
    pub(super) fn choose_transport(&self, first: usize) -> usize {
        let last = self.transports.len() - 1;
        for index in first..last {
            match self.transports[index].link.health() {
                Ok(()) => return self.log_transport(index, None),
                // These hold for every transport, and the link gives them to the batch.
                Err(
                    TransferError::Stale { .. }
                    | TransferError::Fenced { .. }
                    | TransferError::Closed,
                ) => return index,
                Err(reason) => self.log_transport(index + 1, Some(&reason)),
            };
        }
        last
    }

    /// The same-host link, if it takes `batch` and is better than transport `index`.
    pub(super) fn same_host_for(&self, batch: &Batch, index: usize) -> Option<&Arc<dyn Link>> {
        let (link, first_worse) = self.same_host.as_ref()?;
        (index >= *first_worse && link.takes(batch)).then_some(link)
    }

    /// Notes that batches now take transport `index`, because a better one failed for `reason`.
    pub(super) fn log_transport(&self, index: usize, reason: Option<&TransferError>) -> usize {
        if self.logged_transport.swap(index, Ordering::Relaxed) != index {
            let protocol = self.transports[index].protocol;
            match reason {
                Some(reason) => warn!(peer = self.name, "falling back to {protocol}: {reason}"),
                None => info!(peer = self.name, "back on {protocol}"),
            }
        }
        index
    }

    /// Notes that a request takes transport `index` because the better one needs registered memory.
    pub(super) fn log_unregistered(&self, index: usize, reason: &TransferError) -> usize {
        let protocol = self.transports[index].protocol;
        self.logged_unregistered.call_once(|| {
            warn!(
                peer = self.name,
                "some requests fall back to {protocol}: {reason}"
            );
        });
        index
    }

    pub(super) fn check_current(&self) -> Result<()> {
        match self.is_stale.load(Ordering::Relaxed) {
            true => Err(self.mark_stale()),
            false => Ok(()),
        }
    }

    pub(super) fn mark_stale(&self) -> TransferError {
        self.is_stale.store(true, Ordering::Relaxed);
        TransferError::Stale {
            peer: self.name.clone(),
        }
    }

    /// Asks for the peer's descriptor again, unless someone begins to after this call.
    pub(super) async fn refresh(&self) -> Result<()> {
        let wanted = Instant::now();
        let mut refreshed = self.refreshed.lock().await;
        self.check_current()?;
        if refreshed.0 <= wanted {
            let asked = Instant::now();
            *refreshed = (asked, self.ask(asked).await);
        }
        refreshed.1.clone()
    }

    async fn ask(&self, asked: Instant) -> Result<()> {
        let resolving = (self.shared.resolver).resolve_again(&self.key, self.client.address());
        let resolved = self.shared.while_running(resolving).await;
        let resolved = resolved.map_err(|error| error.into_transfer(&self.name))?;
        let regions = Arc::new(RemoteRegions::new(resolved.descriptor, asked));
        self.observe(resolved.client.address(), regions)
    }

    /// Takes in what was seen under this peer's name, which may show that it has restarted.
    pub(super) fn observe(&self, address: &PeerAddress, seen: Arc<RemoteRegions>) -> Result<()> {
        self.check_current()?;
        let mut regions = self.regions.write();
        if address != self.client.address() || !regions.is_same_incarnation(&seen) {
            // An answer from before this incarnation was seen says nothing about it.
            return Err(match seen.asked < regions.asked {
                true => TransferError::Stale {
                    peer: self.name.clone(),
                },
                false => self.mark_stale(),
            });
        }
        if seen.asked > regions.asked {
            if seen.descriptor != regions.descriptor {
                let same_host = self.same_host.iter().map(|(link, _)| link);
                for link in self.transports.iter().map(|it| &it.link).chain(same_host) {
                    link.update(seen.descriptor.clone());
                }
            }
            *regions = seen;
        }
        Ok(())
    }
}
