use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use store_protocol::{
    Call, Caller, Exists, Heartbeat, Keys, Object, Placement, Report, Site, Status, Sweep,
};
use te_metrics::store::InFlight;
use tokio::runtime::Handle;
use transfer_engine::Engine;

use crate::get::Get;
use crate::hot_cache::HotCache;
use crate::master::Master;
use crate::put_session::Room;
use crate::routes::Routes;
use crate::{
    BatchGetState, Buffers, Config, Error, Found, Listing, Outcome, PutOptions, ReadSession,
    RemoveOptions, Replica, Result, Stat, Stored, Tier, Usage, put, sweep,
};

/// A connection to a store. Clones share it, and calls may run at once.
///
/// Batch calls give one result for each key, in the caller's order, and one that is too long for the
/// master goes in several parts. Buffers must be registered with the client's engine,
/// and calls awaited inside a tokio runtime. After losing the master, the
/// client connects again by itself and repeats the calls that had no answer. So a put may report
/// its own value as a duplicate, and a remove its own work as [`Error::NotFound`]. An outage is
/// waited for once: see [`Config::timeout`] and [`Config::exists_timeout`].
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) master: Master,
    pub(crate) routes: Routes,
    pub(crate) hot_cache: Option<HotCache>,
    pub(crate) session_room: Room,
    pub(crate) disk_reads: AtomicU64,
    pub(crate) runtime: Handle,
}

impl Client {
    /// Connects to the master at `master`, waiting for it up to [`Config::timeout`]. That is
    /// `host:port`, or [names an election](transfer_engine::metadata::MasterAddress) whose leader
    /// is then followed. The client's background work runs on the current runtime.
    pub async fn connect(engine: Engine, master: &str, config: Config) -> Result<Self> {
        let home = config.home.as_ref().unwrap_or(engine.address()).clone();
        let caller = Caller::new(&config.tenant, &home);
        let secret = engine.secret().cloned();
        let shared = Arc::new(Shared {
            master: Master::connect(master, secret, caller, &config).await?,
            routes: Routes::new(engine, home),
            hot_cache: HotCache::new(&config),
            session_room: Room::new(config.put_session_bytes),
            disk_reads: AtomicU64::new(0),
            runtime: Handle::current(),
            config,
        });
        tokio::spawn(send_heartbeats(Arc::downgrade(&shared)));
        Ok(Self(shared))
    }

    /// The engine that moves this client's bytes.
    pub fn engine(&self) -> &Engine {
        self.0.routes.engine()
    }

    /// How many RDMA queue pairs the client's engine holds, draining ones included. The master
    /// hears this number every second.
    pub fn queue_pairs(&self) -> usize {
        self.engine().queue_pairs()
    }

    /// How many values its gets have read after waiting for a donor's disk, or for an upsert that
    /// took the old value's space.
    pub fn disk_reads(&self) -> u64 {
        self.0.disk_reads.load(Ordering::Relaxed)
    }

    /// [`batch_put`](Self::batch_put) for one key, with one copy.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Buffers>) -> Outcome<Stored> {
        only(
            self.batch_put(&[key], [value], &PutOptions::default())
                .await,
        )
    }

    /// Stores the bytes of each value under its key, evicting other objects as needed.
    ///
    /// A key that has a value keeps it, and counts as [stored](Stored::Duplicate), unless the put
    /// is to [replace](PutOptions::replace) it. If another put of the key is unfinished, this one
    /// waits for it, and takes over if it fails.
    ///
    /// Dropping this future revokes the put and frees the buffers; keys that were already
    /// reported to the master as written are stored all the same.
    pub async fn batch_put(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: impl IntoIterator<Item: Into<Buffers>>,
        options: &PutOptions,
    ) -> Vec<Outcome<Stored>> {
        put::run(self, Batch::new(keys, values), options).await
    }

    /// [`batch_get`](Self::batch_get) for one key.
    pub async fn get(&self, key: impl AsRef<[u8]>, target: impl Into<Buffers>) -> Outcome<Found> {
        only(self.batch_get(&[key], [target]).await)
    }

    /// Reads each key's value into the front of its target, and leases it: this is
    /// [`batch_get_submit`](Self::batch_get_submit), then
    /// [`batch_get_complete`](Self::batch_get_complete).
    pub async fn batch_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        targets: impl IntoIterator<Item: Into<Buffers>>,
    ) -> Vec<Outcome<Found>> {
        Get::run(self.clone(), Batch::new(keys, targets)).await
    }

    /// Looks the batch up, and starts the transfers of what the hot cache lacks. It waits for the
    /// master but for no donor. Errors come from [`batch_get_complete`](Self::batch_get_complete).
    ///
    /// Dropping this future, or the state, cancels the get and frees its guards and buffers.
    pub async fn batch_get_submit(
        &self,
        keys: &[impl AsRef<[u8]>],
        targets: impl IntoIterator<Item: Into<Buffers>>,
    ) -> BatchGetState {
        BatchGetState::submit(self, Batch::new(keys, targets)).await
    }

    /// Waits until each key has been read and the read checked, from another copy if one failed.
    /// Calling it late changes no result.
    ///
    /// Dropping this future cancels the get and frees its guards and buffers.
    pub async fn batch_get_complete(&self, state: BatchGetState) -> Vec<Outcome<Found>> {
        state.complete().await
    }

    /// [`batch_exists`](Self::batch_exists) for one key.
    pub async fn exists(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        only(self.batch_exists(&[key]).await)
    }

    /// Says which keys have a value, and leases those, so that a get soon after finds them.
    pub async fn batch_exists(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<bool>> {
        self.ask_existence(Call::Exists, keys.iter().collect())
            .await
    }

    /// Says which keys have a value. It leases nothing and does not count as a use, so it changes
    /// nothing about what is evicted.
    pub async fn batch_probe(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<bool>> {
        self.ask_existence(Call::Probe, keys.iter().collect()).await
    }

    /// How many keys have a value before the first that has none. It leases only those.
    pub async fn leading_hits(&self, keys: &[impl AsRef<[u8]>]) -> Result<usize> {
        let _in_flight = InFlight::begin();
        self.0.master.leading_hits(keys.iter().collect()).await
    }

    /// Gives each value's length and where its copies are, and leases it.
    pub async fn batch_stat(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<Stat>> {
        let _in_flight = InFlight::begin();
        let describe = |object: &Object, sites: &[Site]| {
            let site = |copy: &Placement| &sites[copy.site as usize];
            let replica = |copy: &Placement| Replica {
                engine_address: site(copy).address.clone(),
                addr: copy.extents.first().map(|it| it.addr),
            };
            let copies = object.placements.iter();
            let is_in_memory = copies.clone().any(|it| !it.extents.is_empty());
            Stat {
                tier: if is_in_memory {
                    Tier::Memory
                } else {
                    Tier::Disk
                },
                len: object.len as usize,
                segments: copies.clone().map(|it| site(it).name.clone()).collect(),
                replicas: copies.map(replica).collect(),
            }
        };
        self.0.master.stat(keys.iter().collect(), describe).await
    }

    /// Leases each key's value and notes its version, for reads of its ranges.
    pub async fn begin_reads(&self, keys: &[impl AsRef<[u8]>]) -> ReadSession {
        let _in_flight = InFlight::begin();
        ReadSession::begin(self, keys.iter().collect()).await
    }

    /// Begins to list the keys that have a value and a match of `pattern`, which is as for
    /// [`remove_matching`](Self::remove_matching). The empty pattern matches every key.
    ///
    /// Listing leases nothing and does not count as a use.
    pub async fn list(&self, pattern: &str) -> Result<Listing> {
        Listing::begin(self, pattern, Sweep::default()).await
    }

    /// [`batch_remove`](Self::batch_remove) for one key, unforced.
    pub async fn remove(&self, key: impl AsRef<[u8]>) -> Result<()> {
        only(self.batch_remove(&[key], &RemoveOptions::default()).await)
    }

    /// Removes objects. Once this future has been polled, dropping it may not stop the removal.
    pub async fn batch_remove(
        &self,
        keys: &[impl AsRef<[u8]>],
        options: &RemoveOptions,
    ) -> Vec<Result<()>> {
        let _in_flight = InFlight::begin();
        let keys = keys.iter().collect();
        self.0.master.remove(&keys, options.force).await
    }

    /// Removes the objects whose key has a match of the regular expression `pattern`, anywhere in
    /// it, and returns how many that were. Otherwise like [`remove_all`](Self::remove_all).
    ///
    /// The syntax is that of the `regex` crate. The matching is done here, so every key of the
    /// tenant is sent to this client.
    pub async fn remove_matching(&self, pattern: &str, options: &RemoveOptions) -> Result<u64> {
        let _in_flight = InFlight::begin();
        sweep::remove_matching(self, pattern, options.force).await
    }

    /// Removes every object of the tenant, leased ones only if forced, and returns how many that were.
    ///
    /// It goes through the index in short steps, between which the master serves others, so objects
    /// that are put meanwhile may stay. An error, or dropping this future, stops it partway.
    pub async fn remove_all(&self, options: &RemoveOptions) -> Result<u64> {
        let _in_flight = InFlight::begin();
        sweep::remove_all(&self.0, options.force).await
    }

    /// Asks the master how large and how full the store is.
    pub async fn usage(&self) -> Result<Usage> {
        let usage = self.0.master.usage().await?;
        Ok(Usage {
            donors: usage.donors,
            capacity_bytes: usage.capacity_bytes,
            used_bytes: usage.used_bytes,
            disk_capacity_bytes: usage.disk_capacity_bytes,
            disk_used_bytes: usage.disk_used_bytes,
            objects: usage.objects,
            evictions: usage.evictions,
        })
    }

    /// Asks the master for its donors, its clients and what it has served.
    pub async fn report(&self) -> Result<Report> {
        self.0.master.report().await
    }

    async fn ask_existence(&self, verb: fn(Exists) -> Call, keys: Keys) -> Vec<Result<bool>> {
        let (_in_flight, call) = (InFlight::begin(), |keys| verb(Exists { keys }));
        let read = |status| match status {
            Status::Done => Ok(true),
            Status::NotFound => Ok(false),
            other => Err(Error::from_status(other)),
        };
        self.0.master.per_status(&keys, call, read).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("master", &self.0.master.address())
            .finish_non_exhaustive()
    }
}

/// The arguments of a put or a get, owned.
pub(crate) struct Batch {
    pub(crate) keys: Keys,
    /// Padded to the number of keys, so that every key and every buffer gets an outcome.
    pub(crate) buffers: Vec<Buffers>,
    pub(crate) validity: Result<()>,
}

impl Batch {
    pub(crate) fn new(
        keys: &[impl AsRef<[u8]>],
        buffers: impl IntoIterator<Item: Into<Buffers>>,
    ) -> Self {
        let mut buffers: Vec<_> = buffers.into_iter().map(Into::into).collect();
        let mismatch = Error::BatchMismatch {
            keys: keys.len(),
            buffers: buffers.len(),
        };
        let validity = (keys.len() == buffers.len()).then_some(()).ok_or(mismatch);
        buffers.resize_with(buffers.len().max(keys.len()), Buffers::default);
        Self {
            keys: keys.iter().collect(),
            buffers,
            validity,
        }
    }
}

/// Runs for as long as anything else holds the client.
async fn send_heartbeats(client: Weak<Shared>) {
    while let Some(shared) = client.upgrade() {
        let engine = shared.routes.engine();
        let heartbeat = || {
            Heartbeat::new(
                engine.incarnation().into(),
                engine.name(),
                engine.queue_pairs(),
            )
            .with_metrics_at(te_metrics::scrape_address(engine.address().host()))
        };
        let pause = shared.master.beat(heartbeat);
        drop(shared);
        tokio::time::sleep(pause).await;
    }
}

fn only<T>(mut results: Vec<T>) -> T {
    results.pop().expect("a batch has a result for each key")
}
