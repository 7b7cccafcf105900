use std::{
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Instant,
};

use parking_lot::RwLock;
use tracing::{debug, info, warn};
use transport_core::{Link, Remote, Result, provider::Batch};

use super::{Peers, view::View};
use crate::{
    Error, LinkToken, PeerAddress, Protocol, TransferError, peer_port::Client, resolver::Origin,
};

/// What this node knows of one life of a peer, and its links to it.
#[derive(Debug)]
pub(super) struct Contact {
    pub(super) name: String,
    pub(super) client: Client,
    /// Best first, and never empty.
    pub(super) routes: Vec<Route>,
    /// The same-host link, which takes only some batches, and the first route that it is better than.
    shortcut: Option<(Arc<dyn Link>, usize)>,
    pub(super) peers: Arc<Peers>,
    origin: Origin,
    view: RwLock<Arc<View>>,
    is_stale: AtomicBool,
    /// When the last refresh began, and how it went. Held during one, so that callers share it.
    refreshed: tokio::sync::Mutex<(Instant, Result<()>)>,
    /// The route in use, so that a change is logged once.
    logged_route: AtomicUsize,
    logged_unregistered: Once,
}

#[derive(Debug)]
pub(super) struct Route {
    pub(super) protocol: Protocol,
    pub(super) link: Arc<dyn Link>,
}

impl Contact {
    /// Opens a link on each transport that both ends have.
    pub(super) fn new(
        peers: Arc<Peers>,
        origin: Origin,
        client: Client,
        view: Arc<View>,
        token: Option<LinkToken>,
    ) -> Result<Arc<Self>> {
        let node = peers.node.upgrade().ok_or(TransferError::Closed)?;
        let name = view.descriptor.name.clone();
        let mut remote =
            Remote::new(view.descriptor.clone()).with_handshake(Arc::new(client.clone()));
        remote.token = token;

        let (mut routes, mut shortcut, mut first_lack) = (Vec::new(), None, None);
        for transport in &node.transports {
            let is_shortcut = transport.protocol() == Protocol::Local;
            match transport.open(remote.clone()) {
                Ok(link) if is_shortcut => shortcut = Some((link, routes.len())),
                Err(lack) if is_shortcut => debug!(peer = name, "{lack}"),
                Ok(link) => routes.push(Route {
                    protocol: transport.protocol(),
                    link,
                }),
                Err(lack) if routes.is_empty() => first_lack = first_lack.or(Some(lack)),
                Err(_) => {}
            }
        }
        match (routes.first(), first_lack) {
            (None, lack) => return Err(lack.unwrap_or(TransferError::Closed)),
            (Some(best), Some(lack)) => info!(peer = name, "using {}, since {lack}", best.protocol),
            (Some(_), None) => {}
        }
        Ok(Arc::new(Self {
            name,
            client,
            routes,
            shortcut,
            peers,
            origin,
            refreshed: tokio::sync::Mutex::new((view.asked, Ok(()))),
            view: RwLock::new(view),
            is_stale: AtomicBool::new(false),
            logged_route: AtomicUsize::new(0),
            logged_unregistered: Once::new(),
        }))
    }

    pub(super) fn with_token(&self, token: LinkToken) -> Result<Arc<Self>> {
        self.check_alive()?;
        let (peers, origin) = (self.peers.clone(), self.origin.clone());
        Self::new(peers, origin, self.client.clone(), self.view(), Some(token))
    }

    pub(super) fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    /// The first route from `first` on that is not known to be down, or else the last of all.
    pub(super) fn choose_route(&self, first: usize) -> usize {
        let last = self.routes.len() - 1;
        for index in first..last {
            match self.routes[index].link.health() {
                Ok(()) => return self.log_route(index, None),
                // These hold for every route, and the link gives them to the batch.
                Err(
                    TransferError::Stale { .. }
                    | TransferError::Fenced { .. }
                    | TransferError::Closed,
                ) => return index,
                Err(reason) => self.log_route(index + 1, Some(&reason)),
            };
        }
        last
    }

    /// The same-host link, if it takes `batch` and is better than route `index`.
    pub(super) fn shortcut_for(&self, batch: &Batch, index: usize) -> Option<&Arc<dyn Link>> {
        let (link, first_worse) = self.shortcut.as_ref()?;
        (index >= *first_worse && link.takes(batch)).then_some(link)
    }

    /// Notes that batches now take route `index`, because a better one failed for `reason`.
    pub(super) fn log_route(&self, index: usize, reason: Option<&TransferError>) -> usize {
        if self.logged_route.swap(index, Ordering::Relaxed) != index {
            let protocol = self.routes[index].protocol;
            match reason {
                Some(reason) => warn!(peer = self.name, "falling back to {protocol}: {reason}"),
                None => info!(peer = self.name, "back on {protocol}"),
            }
        }
        index
    }

    /// Notes that a request takes route `index` because the better one needs registered memory.
    pub(super) fn log_unregistered(&self, index: usize, reason: &TransferError) -> usize {
        let protocol = self.routes[index].protocol;
        self.logged_unregistered.call_once(|| {
            warn!(
                peer = self.name,
                "some requests fall back to {protocol}: {reason}"
            );
        });
        index
    }

    pub(super) fn check_alive(&self) -> Result<()> {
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
        self.check_alive()?;
        if refreshed.0 <= wanted {
            let asked = Instant::now();
            *refreshed = (asked, self.revisit(asked).await);
        }
        refreshed.1.clone()
    }

    async fn revisit(&self, asked: Instant) -> Result<()> {
        let sighting = (self.peers.resolver).revisit(&self.origin, self.client.address());
        match self.peers.while_running(sighting).await {
            Ok(sighting) => {
                let view = Arc::new(View::new(sighting.descriptor, asked));
                self.observe(sighting.client.address(), view)
            }
            Err(Error::Transfer(error)) => Err(error),
            Err(error) => Err(TransferError::Unreachable {
                peer: self.name.clone(),
                reason: error.to_string(),
            }),
        }
    }

    /// Takes in what was seen under this peer's name, which may show that it has restarted.
    pub(super) fn observe(&self, address: &PeerAddress, seen: Arc<View>) -> Result<()> {
        self.check_alive()?;
        let mut view = self.view.write();
        if address != self.client.address() || !view.is_same_life(&seen) {
            // An answer from before this life was seen says nothing about it.
            return Err(match seen.asked < view.asked {
                true => TransferError::Stale {
                    peer: self.name.clone(),
                },
                false => self.mark_stale(),
            });
        }
        if seen.asked > view.asked {
            if seen.descriptor != view.descriptor {
                let shortcut = self.shortcut.iter().map(|(link, _)| link);
                for link in self.routes.iter().map(|route| &route.link).chain(shortcut) {
                    link.update(seen.descriptor.clone());
                }
            }
            *view = seen;
        }
        Ok(())
    }
}
