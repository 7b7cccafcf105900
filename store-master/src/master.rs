use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use metadata::{Election, MasterAddress};
use parking_lot::Mutex;
use store_protocol::{Call, Reply, Report, Sweep, Tenant};
use te_net::{Admission, Listener, PortSpec};
use tokio::sync::watch;
use transport_core::PeerAddress;

use crate::config::validate_quotas;
use crate::core::{Core, Event, Segment, Stat};
use crate::events;
use crate::leadership::Leadership;
use crate::roster_file::RosterFile;
use crate::server::Server;
use crate::{Config, Error, KvEventCounts, Quotas};

const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) const RPC_PORT: PortSpec = PortSpec {
    name: "the master's RPC port",
    max_connections: 1 << 16,
};

/// A running master. Dropping it stops it, as [`shutdown`](Self::shutdown) does, without waiting.
///
/// While it does not [lead](Self::is_leader) it has no index, and so no keys and no segments.
#[derive(Debug)]
pub struct Master {
    address: SocketAddr,
    advertised_address: Option<String>,
    #[cfg(feature = "admin")]
    pub(crate) election: Option<MasterAddress>,
    #[cfg(feature = "admin")]
    pub(crate) admission: Admission,
    /// Weak, so that the index goes with its term. Closed once the master has stopped.
    server: watch::Receiver<Weak<Server>>,
    stop: watch::Sender<()>,
    quotas: Arc<Mutex<Option<Quotas>>>,
    events: Option<Arc<events::Shared>>,
}

impl Master {
    /// Listens on exactly `address` (`host:port`, where port 0 picks a free one) and serves on the
    /// current runtime. With an [election](Config::election) it starts as a standby.
    pub async fn start(address: &str, config: Config) -> Result<Self, Error> {
        config.validate()?;
        let cannot_listen = |cause| Error::Listen {
            address: address.into(),
            cause,
        };
        let admission = Admission::new(&config.secret, &config.trusted_networks);
        let listener = Listener::bind(RPC_PORT, address, admission).await;
        let listener = listener.map_err(cannot_listen)?;
        let is_port_random = address
            .rsplit(':')
            .next()
            .is_some_and(|it| it.parse() == Ok(0_u16));
        let address = listener.local_addr().map_err(cannot_listen)?;
        let events = events::Port::bind(&config).await?;
        let (stop, server) = (watch::Sender::new(()), watch::Sender::new(Weak::new()));
        let mut master = Self {
            address,
            advertised_address: None,
            #[cfg(feature = "admin")]
            election: config.election.clone(),
            #[cfg(feature = "admin")]
            admission: listener.admission().clone(),
            server: server.subscribe(),
            stop,
            quotas: Arc::new(Mutex::new(config.quotas.clone())),
            events: events.as_ref().map(|it| it.shared.clone()),
        };
        let leadership = Leadership {
            config: config.clone(),
            listener,
            events,
            stop: master.stop.subscribe(),
            server,
            quotas: master.quotas.clone(),
        };
        if let Some(venue) = &config.election {
            let election = master.enter(venue, &config).await?;
            tokio::spawn(leadership.run_for_election(election));
        } else if let Some(path) = config.roster_file {
            let opened = RosterFile::open(path.clone()).await;
            let storage = opened.map_err(|cause| Error::RosterFile { path, cause })?;
            tokio::spawn(leadership.lead_alone(Some(storage)));
        } else if let Some(folder) = config.state_dir {
            let path = folder.join(format!("master-{}.roster", address.port()));
            let opened = RosterFile::open_default(path.clone(), is_port_random).await;
            let storage = opened.map_err(|cause| Error::RosterFile { path, cause })?;
            tokio::spawn(leadership.lead_alone(storage));
        } else {
            tokio::spawn(leadership.lead_alone(None));
        }
        Ok(master)
    }

    async fn enter(&mut self, venue: &MasterAddress, config: &Config) -> Result<Election, Error> {
        let invalid = |expected| Error::Config {
            setting: "advertised_address",
            expected,
        };
        let address = match &config.advertised_address {
            Some(given) => PeerAddress::with_default_port(given, self.address.port())
                .map_err(|_| invalid("HOST or HOST:PORT"))?
                .to_string(),
            None => self.address.to_string(),
        };
        let ip = address.parse().ok().map(|it: SocketAddr| it.ip());
        if ip.is_some_and(|it| it.is_loopback()) {
            tracing::warn!(
                address,
                "only this host can reach the address that the election publishes"
            );
        }
        if ip.is_some_and(|it| it.is_unspecified()) {
            return Err(invalid(
                "set to an address that other hosts can reach, which \"every interface\" is not",
            ));
        }
        let address = self.advertised_address.insert(address);
        let election = Election::enter(venue, address, config.leader_lease).await;
        election.map_err(Error::Election)
    }

    /// Whether it serves: always if it has no election, until it stops.
    pub fn is_leader(&self) -> bool {
        self.server().is_some()
    }

    /// The address that it publishes when it is elected, if it has an election.
    pub fn advertised_address(&self) -> Option<&str> {
        self.advertised_address.as_deref()
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where subscribers to its [KV events](Config::kv_events) connect, if it has those.
    pub fn kv_events_address(&self) -> Option<SocketAddr> {
        self.events.as_ref().map(|it| it.address)
    }

    /// What it has sent them.
    pub fn kv_event_counts(&self) -> KvEventCounts {
        self.events
            .as_ref()
            .map(|it| *it.counts.lock())
            .unwrap_or_default()
    }

    /// The memory that donors lend, in the order of its names.
    pub fn segments(&self) -> Vec<Segment> {
        self.inspect(Core::segments).unwrap_or_default()
    }

    /// Its donors, its clients and what it has served, if it leads.
    pub fn report(&self) -> Option<Report> {
        self.inspect(Core::report)
    }

    /// The keys of one tenant.
    pub fn tenant(&self, tenant: Tenant) -> Namespace<'_> {
        Namespace {
            master: self,
            tenant,
        }
    }

    /// [`Namespace::keys`] of the default tenant.
    pub fn keys(&self, limit: usize) -> Vec<Vec<u8>> {
        self.tenant(Tenant::default()).keys(limit)
    }

    /// [`Namespace::stat`] of the default tenant.
    pub fn stat(&self, key: impl AsRef<[u8]>) -> Option<Stat> {
        self.tenant(Tenant::default()).stat(key)
    }

    /// [`Namespace::remove_all`] of the default tenant, repeated until it is confirmed or this master
    /// leads no more.
    pub async fn remove_all(&self, force: bool) -> u64 {
        let mut removed = 0;
        loop {
            match self.tenant(Tenant::default()).remove_all(force).await {
                Ok(rest) => return removed + rest,
                Err(unfinished) => removed += unfinished.removed,
            }
            if !self.is_leader() {
                return removed;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Its [quotas](Config::quotas), if it has any.
    pub fn quotas(&self) -> Option<Quotas> {
        self.quotas.lock().clone()
    }

    /// Replaces all its [quotas](Config::quotas), for this term and later ones. It fails if the
    /// master was started with none. A tenant that is now over its quota is evicted down to it.
    pub fn set_quotas(&self, quotas: Quotas) -> Result<(), Error> {
        validate_quotas(&quotas)?;
        let mut current = self.quotas.lock();
        let current = current.as_mut().ok_or(Error::Config {
            setting: "quotas",
            expected: "set at its start, if only to an empty map, to be changed later",
        })?;
        if let Some(server) = self.server() {
            server.handle(Event::Quotas(quotas.clone()));
        }
        *current = quotas;
        Ok(())
    }

    /// Closes the listener and every connection, and resigns. The next master rebuilds the index.
    pub async fn shutdown(&self) {
        self.stop.send_replace(());
        self.stopped().await;
    }

    /// Returns once it has stopped: by a shutdown, or by itself after a panic.
    pub async fn stopped(&self) {
        let mut server = self.server.clone();
        while server.changed().await.is_ok() {}
    }

    fn server(&self) -> Option<Arc<Server>> {
        let server = self.server.borrow().upgrade();
        server.filter(|server| server.leads())
    }

    fn inspect<T>(&self, look: impl FnOnce(&Core) -> T) -> Option<T> {
        Some(self.server()?.inspect(look))
    }
}

/// One tenant's keys, in the master's own process. See [`Master::tenant`].
#[derive(Debug)]
pub struct Namespace<'a> {
    master: &'a Master,
    tenant: Tenant,
}

impl Namespace<'_> {
    /// Up to `limit` of the keys that have a value, in no order. It leases nothing and lets other
    /// calls go between its steps, but its own time grows with the index.
    pub fn keys(&self, limit: usize) -> Vec<Vec<u8>> {
        let list = |from| self.master.inspect(|core| core.list_of(&self.tenant, from));
        let (mut keys, mut next) = (Vec::new(), Some(0));
        while keys.len() < limit
            && let Some(listed) = next.and_then(list)
        {
            let wanted = listed.keys.iter().take(limit - keys.len());
            keys.extend(wanted.map(Vec::from));
            next = listed.next;
        }
        keys
    }

    /// Describes the value of `key`, if it has one. It leases nothing.
    pub fn stat(&self, key: impl AsRef<[u8]>) -> Option<Stat> {
        self.master
            .inspect(|core| core.describe(&self.tenant, key.as_ref()))?
    }

    /// Removes every object that is not leased, or with `force` every one, and returns how many
    /// that were. Other calls go between its steps. Dropping this future stops it partway.
    pub async fn remove_all(&self, force: bool) -> Result<u64, UnfinishedRemoval> {
        let session = self
            .master
            .server()
            .and_then(|it| it.local_session(&self.tenant));
        let session = session.ok_or(UnfinishedRemoval { removed: 0 })?;
        let sweep = |from| Sweep {
            from,
            remove: true,
            force,
            ..Sweep::default()
        };
        let (mut removed, mut next) = (0, Some(0));
        while let Some(from) = next {
            let Ok(Reply::Swept(swept)) = session.call(Call::Sweep(sweep(from))).await else {
                return Err(UnfinishedRemoval { removed });
            };
            (removed, next) = (removed + swept.removed, swept.next);
            tokio::task::yield_now().await;
        }
        Ok(removed)
    }
}

/// A [removal](Namespace::remove_all) that has left some objects, or might not outlive the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the master is cut off from its donors or leads no more, so objects may remain; try again")]
#[non_exhaustive]
pub struct UnfinishedRemoval {
    /// How many objects are known to have gone.
    pub removed: u64,
}
