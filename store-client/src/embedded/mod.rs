//! An engine, a client and a donor in one process, as an inference server embeds them.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! use store_client::embedded::{EmbeddedConfig, EmbeddedStore};
//!
//! let store = EmbeddedStore::open(EmbeddedConfig::new("127.0.0.1:50051", 4 << 30)).await?;
//! let values = store.staging.batch_get(&["page-0"]).await;
//! store.close().await;
//! # Ok(()) }
//! ```

pub mod codes;
mod config;
mod mooncake;
mod name;
mod start;

use std::fmt;
use std::time::Duration;

use futures::future::join;
use parking_lot::Mutex;
use store_donor::{Donor, Mounts};
use te_metrics::Exporter;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use transfer_engine::Engine;

pub use self::config::{EmbeddedConfig, OpenError};
use self::name::NameClaim;
pub use self::name::{SegmentName, close_inherited_names};
use crate::{BufferPool, Client, Error, Staging};

/// How long a health check waits for the master.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

/// A process's part in a store. Dropping it leaves in the background, and hands nothing over.
pub struct EmbeddedStore {
    /// For values in registered memory.
    pub client: Client,
    /// For values in ordinary memory.
    pub staging: Staging,
    /// For lending more memory.
    pub mounts: Mounts,
    /// The name of the memory that it lends, or would.
    pub name: SegmentName,
    donor: Option<Donor>,
    hand_over_timeout: Duration,
    is_engine_shared: bool,
    /// What the next store of this host may want.
    claim_and_port: Mutex<(Option<NameClaim>, Option<Exporter>)>,
}

impl EmbeddedStore {
    /// Starts an engine under a name that no other store of this host has, connects to the master,
    /// and lends it memory. Dropping this future undoes all that in the background.
    pub async fn open(config: EmbeddedConfig) -> Result<Self, OpenError> {
        let (engine, name, claim) = start::engine(&config).await?;
        let shared = config.shared_engine.as_ref().map(Engine::incarnation);
        let is_engine_shared = shared == Some(engine.incarnation());
        let joined = Self::join(&engine, name, claim, config, is_engine_shared).await;
        if joined.is_err() && !is_engine_shared {
            engine.shutdown().await;
        }
        joined
    }

    async fn join(
        engine: &Engine,
        name: String,
        claim: Option<NameClaim>,
        config: EmbeddedConfig,
        is_engine_shared: bool,
    ) -> Result<Self, OpenError> {
        let (mut master, mut client, mut donor) = (config.master, config.client, config.donor);
        let pool = BufferPool::new(config.staging_bytes).map_err(Error::from)?;
        if let Some(node) = &config.node {
            let info = start::attach(engine, node, config.engine.start_timeout).await?;
            (master, client.tenant, client.home) = (info.master, info.tenant, Some(info.home));
        }
        let home = client.home.as_ref().unwrap_or(engine.address());
        let name = SegmentName::new(name, home.clone(), &master);
        let exporter = config.metrics_port.map(|port| start::metrics(engine, port));
        let exporter = exporter.transpose()?;

        // A client stays on the runtime that connected it.
        let runtime = config.client_runtime.unwrap_or_else(Handle::current);
        let (its_engine, its_master) = (engine.clone(), master.clone());
        let connect = async move { Client::connect(its_engine, &its_master, client).await };
        let client = AbortOnDropHandle::new(runtime.spawn(connect)).await;
        let client = client.unwrap_or(Err(Error::Closed))?;
        let staging = Staging::new(&client, pool).await?;

        donor.name = Some(name.own());
        let mounts = Mounts::new(engine.clone(), &master, &donor);
        let donor = match donor.capacity {
            0 => None,
            _ => Some(Donor::start(engine.clone(), &master, donor).await?),
        };
        if let Some(exporter) = &exporter {
            let client = client.clone();
            exporter.serve_health(move || has_master(client.clone()));
        }
        Ok(Self {
            client,
            staging,
            mounts,
            name,
            donor,
            hand_over_timeout: config.hand_over_timeout,
            is_engine_shared,
            claim_and_port: Mutex::new((claim, exporter)),
        })
    }

    /// The donor, unless it lends nothing.
    pub fn donor(&self) -> Option<&Donor> {
        self.donor.as_ref()
    }

    /// What a put [prefers](crate::PutOptions::prefer) to stay near: its segment, then its host.
    pub fn own_and_host(&self) -> [String; 2] {
        [
            self.name.own(),
            self.client.engine().address().host().into(),
        ]
    }

    /// Whether it runs on the [shared engine](EmbeddedConfig::shared_engine).
    pub fn is_engine_shared(&self) -> bool {
        self.is_engine_shared
    }

    /// Whether the master answers within two seconds.
    pub async fn is_healthy(&self) -> bool {
        has_master(self.client.clone()).await
    }

    /// [Hands over](Self::hand_over), and shuts the engine down unless that is shared.
    pub async fn close(self) {
        self.hand_over(None).await;
        if !self.is_engine_shared {
            self.client.engine().shutdown().await;
        }
    }

    /// Has the donor and the mounts [hand their objects over](Donor::hand_over) and leave, `within`
    /// some time or the [usual one](EmbeddedConfig::hand_over_timeout). The client goes on working.
    ///
    /// Dropping this future changes nothing. To cut it short, call [`leave`](Self::leave).
    pub async fn hand_over(&self, within: Option<Duration>) {
        if let Some(lost @ 1..) = self.depart(within.unwrap_or(self.hand_over_timeout)).await {
            tracing::info!("left the store; objects lost with their only copy: {lost}");
        }
    }

    /// Withdraws all the lent memory now.
    pub async fn leave(&self) {
        self.depart(Duration::ZERO).await;
    }

    /// The number of objects that were lost, if a master has told.
    async fn depart(&self, within: Duration) -> Option<u64> {
        // Its replacement need not wait for the handover.
        *self.claim_and_port.lock() = (None, None);
        let own = async { self.donor()?.hand_over(within).await.lost_objects };
        join(own, self.mounts.hand_over(within)).await.0
    }
}

impl fmt::Debug for EmbeddedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EmbeddedStore").field(&self.name).finish()
    }
}

async fn has_master(client: Client) -> bool {
    let usage = tokio::time::timeout(HEALTH_TIMEOUT, client.usage()).await;
    usage.is_ok_and(|usage| usage.is_ok())
}
