//! The engine's way to each donor, and which donors have failed lately.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{Id, Site};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use transfer_engine::{Engine, Peer};
use transport_core::{Error, LinkToken, PeerAddress, Result};

use crate::core::{Distance, Unhealthy, UnhealthyDonors};

/// How often a donor that failed a transfer is asked whether it is back.
const RECHECK: Duration = Duration::from_secs(2);

/// How long an unused route is kept, since nobody tells a client that a donor has gone.
const IDLE_ROUTE: Duration = Duration::from_secs(600);

/// The same once its engine has a new donor, lest each mount that comes and goes leave its links.
const IDLE_SIBLING: Duration = Duration::from_secs(5);

pub(crate) struct Routes {
    engine: Engine,
    /// An address on this host, as donors would advertise it.
    home: PeerAddress,
    runtime: Handle,
    /// By donor id, with the time of the last use.
    known: Mutex<HashMap<u64, (Arc<Route>, Instant)>>,
    /// By donor id, the task that waits for the donor to answer again.
    unhealthy: Mutex<HashMap<u64, (Unhealthy, AbortOnDropHandle<()>)>>,
}

/// The way to one incarnation of one donor.
pub(crate) struct Route {
    engine: Engine,
    site: Site,
    distance: Distance,
    /// Has no token, so no fence disturbs reads.
    reader: OnceCell<Peer>,
    writer: Mutex<Option<(Id, Peer)>>,
    /// When the donor last answered a probe. Held during one, so that slow transfers share it.
    answered_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Routes {
    pub(crate) fn new(engine: Engine, home: PeerAddress) -> Self {
        Self {
            engine,
            home,
            runtime: Handle::current(),
            known: Mutex::default(),
            unhealthy: Mutex::default(),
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
            // A donor with a disk keeps its id from one incarnation to the next.
            if let Some((route, used_at)) = known.get_mut(&site.donor)
                && route.site.incarnation == site.incarnation
            {
                *used_at = now;
                return route.clone();
            }
            self.unhealthy.lock().remove(&site.donor);
            known.retain(|_, (route, used_at)| {
                let is_sibling = route.site.incarnation == site.incarnation;
                let kept_for = if is_sibling { IDLE_SIBLING } else { IDLE_ROUTE };
                !route.is_superseded_by(site) && now.duration_since(*used_at) < kept_for
            });
            let route = Arc::new(Route::new(&self.engine, &self.home, site));
            known.insert(site.donor, (route.clone(), now));
            route
        };
        sites.iter().map(route_to).collect()
    }

    /// Marks a donor until it answers again. A graver mark that it has stays.
    pub(crate) fn mark_unhealthy(&self, route: &Arc<Route>, health: Unhealthy) {
        let mut unhealthy = self.unhealthy.lock();
        match unhealthy.get(&route.site.donor) {
            Some((held, recovery)) if *held >= health && !recovery.is_finished() => {}
            _ => {
                let recovery = route.clone().recovery(health);
                // One that stays away for this long may be offered no more.
                let task = self.runtime.spawn(async {
                    let _ = timeout(IDLE_ROUTE, recovery).await;
                });
                unhealthy.insert(route.site.donor, (health, AbortOnDropHandle::new(task)));
            }
        }
    }

    pub(crate) fn unhealthy(&self) -> UnhealthyDonors {
        let mut unhealthy = self.unhealthy.lock();
        unhealthy.retain(|_, (_, recovery)| !recovery.is_finished());
        unhealthy.iter().map(|(&donor, it)| (donor, it.0)).collect()
    }
}

impl Route {
    fn new(engine: &Engine, home: &PeerAddress, site: &Site) -> Self {
        let is_this_host = |address: PeerAddress| address.host() == home.host();
        let distance = if site.incarnation == u64::from(engine.incarnation()) {
            Distance::ThisEngine
        } else if site.address.parse().is_ok_and(is_this_host) {
            Distance::ThisHost
        } else {
            Distance::Elsewhere
        };
        Self {
            engine: engine.clone(),
            site: site.clone(),
            distance,
            reader: OnceCell::new(),
            writer: Mutex::default(),
            answered_at: tokio::sync::Mutex::default(),
        }
    }

    pub(crate) fn distance(&self) -> Distance {
        self.distance
    }

    /// The peer to read through, or to write through under `token`, if the route is open.
    pub(crate) fn peer(&self, token: Option<Id>) -> Option<Peer> {
        self.under(token, self.reader.get()?).ok()
    }

    /// Like [`peer`](Self::peer), but opens the route first, within `stall_timeout`.
    pub(crate) async fn open(&self, token: Option<Id>, stall_timeout: Duration) -> Result<Peer> {
        // Callers take turns to open, so without this their waits for a frozen donor would add up.
        let reader = timeout(stall_timeout, self.reader()).await;
        self.under(token, reader.map_err(|_| self.timed_out(stall_timeout))??)
    }

    /// Resolves once the donor has gone `stall_timeout` without answering on its peer port. Unlike a
    /// deadline, that tells a frozen or cut-off donor from a long transfer.
    pub(crate) async fn silence(&self, stall_timeout: Duration) -> Error {
        let pause = stall_timeout / 4;
        let answer = async || {
            loop {
                sleep(pause).await;
                if self.probe(pause).await.is_ok() {
                    break;
                }
            }
        };
        while timeout(stall_timeout, answer()).await.is_ok() {}
        self.timed_out(stall_timeout)
    }

    /// Resolves once the donor answers, or is known to be gone for good.
    async fn recovery(self: Arc<Self>, health: Unhealthy) {
        // Calls fail while a donor is down, and the silence may have been this process's own.
        if health < Unhealthy::Down {
            sleep(RECHECK).await;
        }
        loop {
            // A question to a silent donor is always open, so that its return is seen at once.
            match timeout(RECHECK, self.ask()).await {
                Ok(Ok(()) | Err(Error::Stale { .. })) => return,
                Ok(Err(_)) => sleep(RECHECK).await,
                Err(_) => {}
            }
        }
    }

    /// Asks the donor whether it is there, unless it has said so within `lately`.
    async fn probe(&self, lately: Duration) -> Result<()> {
        let mut answered_at = self.answered_at.lock().await;
        if answered_at.is_none_or(|at| at.elapsed() >= lately) {
            self.ask().await?;
            *answered_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn ask(&self) -> Result<()> {
        let answer = self.reader().await?.probe().await;
        answer.map_err(|error| error.into_transfer(&self.site.address))
    }

    async fn reader(&self) -> Result<&Peer> {
        let (address, incarnation) = (&self.site.address, self.site.incarnation.into());
        let open = || self.engine.open_exact(address, incarnation);
        let opened = self.reader.get_or_try_init(open).await;
        opened.map_err(|error| error.into_transfer(&self.site.address))
    }

    fn timed_out(&self, after: Duration) -> Error {
        let peer = self.site.address.clone();
        Error::TimedOut { peer, after }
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
        let peer = peer.map_err(|error| error.into_transfer(&self.site.address))?;
        *writer = Some((token, peer.clone()));
        Ok(peer)
    }

    fn is_superseded_by(&self, site: &Site) -> bool {
        self.site.address == site.address && self.site.incarnation != site.incarnation
    }
}

#[cfg(test)]
mod tests {
    use transfer_engine::{EngineConfig, Protocol};

    use super::*;

    const STALL_TIMEOUT: Duration = Duration::from_secs(1);

    async fn tcp_engine() -> Engine {
        let mut config = EngineConfig::default();
        config.protocols = Protocol::Tcp.into();
        Engine::start(config).await.unwrap()
    }

    #[tokio::test]
    async fn a_new_donor_ends_the_idle_routes_to_its_own_engine_alone() {
        let engine = tcp_engine().await;
        let routes = Routes::new(engine.clone(), engine.address().clone());
        let site = |donor, incarnation: u64| Site {
            donor,
            incarnation,
            address: format!("127.0.0.1:{incarnation}"),
            ..Site::default()
        };
        routes.to(&[site(1, 1), site(2, 1), site(3, 2)]);
        for (_, used_at) in routes.known.lock().values_mut() {
            *used_at -= IDLE_SIBLING;
        }
        routes.to(&[site(2, 1), site(4, 1)]);
        let is_kept = [1, 2, 3, 4].map(|it| routes.known.lock().contains_key(&it));
        assert_eq!(is_kept, [false, true, true, true]);
    }

    #[tokio::test]
    async fn a_donor_is_silent_or_unhealthy_only_while_it_does_not_answer() {
        let engine = tcp_engine().await;
        let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let site = |donor, address| Site {
            donor,
            address,
            incarnation: engine.incarnation().into(),
            ..Site::default()
        };
        let sites = [
            site(1, engine.address().to_string()),
            site(2, mute.local_addr().unwrap().to_string()),
        ];
        let routes = Routes::new(engine.clone(), engine.address().clone());
        let [live, frozen] = routes.to(&sites).try_into().ok().unwrap();
        routes.mark_unhealthy(&live, Unhealthy::Down);
        routes.mark_unhealthy(&frozen, Unhealthy::Degraded);
        assert_eq!(routes.unhealthy().len(), 2);

        let watch = async {
            frozen.silence(STALL_TIMEOUT).await;
            while routes.unhealthy().into_keys().ne([2]) {
                sleep(STALL_TIMEOUT / 10).await;
            }
        };
        tokio::select! {
            error = live.silence(STALL_TIMEOUT) => panic!("{error}"),
            watched = timeout(30 * STALL_TIMEOUT, watch) => watched.unwrap(),
        }

        let asked = timeout(RECHECK, live.recovery(Unhealthy::Down)).await;
        asked.expect("a donor that is down is asked at once");
    }
}
