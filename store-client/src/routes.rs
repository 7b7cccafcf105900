//! The engine's way to each donor, and which donors have failed lately.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{Id, Site};
use tokio::sync::OnceCell;
use transfer_engine::{Engine, Peer};
use transport_core::{Error, LinkToken, PeerAddress, Result};

/// How long a donor that failed a transfer is the last choice.
const SUSPICION: Duration = Duration::from_secs(5);

/// How long an unused route is kept, since nobody tells a client that a donor has gone.
const IDLE_ROUTE: Duration = Duration::from_secs(600);

pub(crate) struct Routes {
    engine: Engine,
    timeout: Duration,
    /// By donor id, with the time of the last use.
    known: Mutex<HashMap<u64, (Arc<Route>, Instant)>>,
    /// Donor ids, with the time of the last failure.
    suspects: Mutex<HashMap<u64, Instant>>,
}

/// The way to one life of one donor.
pub(crate) struct Route {
    engine: Engine,
    timeout: Duration,
    site: Site,
    distance: Distance,
    /// Has no token, so no fence disturbs reads.
    reader: OnceCell<Peer>,
    writer: Mutex<Option<(Id, Peer)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distance {
    ThisEngine,
    ThisHost,
    Elsewhere,
}

impl Routes {
    pub(crate) fn new(engine: Engine, timeout: Duration) -> Self {
        Self {
            engine,
            timeout,
            known: Mutex::default(),
            suspects: Mutex::default(),
        }
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The route to each of `sites`. None is opened yet.
    pub(crate) fn to(&self, sites: &[Site]) -> Vec<Arc<Route>> {
        let now = Instant::now();
        let mut known = self.known.lock();
        let route_to = |site: &Site| {
            if let Some((route, used_at)) = known.get_mut(&site.donor) {
                *used_at = now;
                return route.clone();
            }
            known.retain(|_, (route, used_at)| {
                !route.is_superseded_by(site) && now.duration_since(*used_at) < IDLE_ROUTE
            });
            let route = Arc::new(Route::new(self, site));
            known.insert(site.donor, (route.clone(), now));
            route
        };
        sites.iter().map(route_to).collect()
    }

    pub(crate) fn suspect(&self, donor: u64) {
        self.suspects.lock().insert(donor, Instant::now());
    }

    pub(crate) fn suspects(&self) -> Vec<u64> {
        let mut suspects = self.suspects.lock();
        suspects.retain(|_, failed_at| failed_at.elapsed() < SUSPICION);
        suspects.keys().copied().collect()
    }
}

impl Route {
    fn new(
        Routes {
            engine, timeout, ..
        }: &Routes,
        site: &Site,
    ) -> Self {
        let is_this_host = |address: PeerAddress| address.host() == engine.address().host();
        let distance = if site.incarnation == u64::from(engine.incarnation()) {
            Distance::ThisEngine
        } else if site.address.parse().is_ok_and(is_this_host) {
            Distance::ThisHost
        } else {
            Distance::Elsewhere
        };
        Self {
            engine: engine.clone(),
            timeout: *timeout,
            site: site.clone(),
            distance,
            reader: OnceCell::new(),
            writer: Mutex::default(),
        }
    }

    pub(crate) fn donor(&self) -> u64 {
        self.site.donor
    }

    pub(crate) fn distance(&self) -> Distance {
        self.distance
    }

    /// The peer to read through, or to write through under `token`, if the route is open.
    pub(crate) fn peer(&self, token: Option<Id>) -> Option<Peer> {
        self.under(token, self.reader.get()?).ok()
    }

    /// Like [`peer`](Self::peer), but opens the route first.
    pub(crate) async fn open(&self, token: Option<Id>) -> Result<Peer> {
        let peer = || self.site.address.clone();
        let opening = self.reader.get_or_try_init(async || {
            let opened = self.engine.open_at(&self.site.address.parse()?).await;
            let opened = opened.map_err(|error| self.explain(error))?;
            // Another life of the engine may have anything at the donor's addresses.
            match opened.incarnation() == Some(self.site.incarnation.into()) {
                true => Ok(opened),
                false => Err(Error::Stale { peer: peer() }),
            }
        });
        // Callers take turns to open, so without this their waits for a frozen donor would add up.
        let opened = tokio::time::timeout(self.timeout, opening).await;
        let reader = opened.map_err(|_| Error::TimedOut {
            peer: peer(),
            after: self.timeout,
        })??;
        self.under(token, reader)
    }

    fn under(&self, token: Option<Id>, reader: &Peer) -> Result<Peer> {
        let Some(token @ Id { epoch, serial }) = token else {
            return Ok(reader.clone());
        };
        let mut writer = self.writer.lock();
        if let Some((_, peer)) = writer.as_ref().filter(|(current, _)| *current == token) {
            return Ok(peer.clone());
        }
        let peer = reader.with_token(LinkToken { epoch, serial });
        let peer = peer.map_err(|error| self.explain(error))?;
        *writer = Some((token, peer.clone()));
        Ok(peer)
    }

    fn explain(&self, error: transfer_engine::Error) -> Error {
        match error {
            transfer_engine::Error::Transfer(error) => error,
            other => Error::Unreachable {
                peer: self.site.address.clone(),
                reason: other.to_string(),
            },
        }
    }

    fn is_superseded_by(&self, site: &Site) -> bool {
        self.site.address == site.address && self.site.incarnation != site.incarnation
    }
}
