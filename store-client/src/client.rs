use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use store_protocol::{
    Call, Exists, Keys, Object, Placement, Reply, Report, ReportQuery, Site, Status, UsageQuery,
};
use te_metrics::store::InFlight;
use transfer_engine::Engine;

use crate::batch::Batch;
use crate::driver::{get, put};
use crate::shared::Shared;
use crate::{
    BatchGetState, Buffers, Config, Error, Found, Outcome, PutOptions, RemoveOptions, Replica,
    Result, Stat, Stored, Tier, Usage,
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

impl Client {
    /// Connects to the master at `master`, waiting for it up to [`Config::timeout`]. That is
    /// `host:port`, or [names an election](transfer_engine::metadata::MasterAddress) whose leader
    /// is then followed. The client's background work runs on the current runtime.
    pub async fn connect(engine: Engine, master: &str, config: Config) -> Result<Self> {
        Shared::connect(engine, master, config).await.map(Self)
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
        put::run(&self.0, Batch::new(keys, values), options).await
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
        get::run(self.0.clone(), Batch::new(keys, targets)).await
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
        BatchGetState::submit(&self.0, Batch::new(keys, targets)).await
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
        self.0.master.remove(keys, options.force).await
    }

    /// Asks the master how large and how full the store is.
    pub async fn usage(&self) -> Result<Usage> {
        match self.0.master.call(Call::Usage(UsageQuery {})).await?.0 {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Asks the master for its donors, its clients and what it has served.
    pub async fn report(&self) -> Result<Report> {
        match self.0.master.call(Call::Report(ReportQuery {})).await?.0 {
            Reply::Report(report) => Ok(*report),
            _ => Err(Error::unexpected_reply()),
        }
    }

    async fn ask_existence(&self, verb: fn(Exists) -> Call, keys: Keys) -> Vec<Result<bool>> {
        let (_in_flight, call) = (InFlight::begin(), |keys| verb(Exists { keys }));
        let read = |status| match status {
            Status::Done => Ok(true),
            Status::NotFound => Ok(false),
            other => Err(Error::from_status(other)),
        };
        self.0.master.per_status(keys, call, read).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("master", &self.0.master.address())
            .finish_non_exhaustive()
    }
}

fn only<T>(mut results: Vec<T>) -> T {
    results.pop().expect("a batch has a result for each key")
}
