//! What the clones of a client, and its calls in flight, have in common.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use store_protocol::{ClientInfo, Heartbeat, SEAL};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use transfer_engine::{Buffer, Engine};

use crate::donors::Routes;
use crate::hot_cache::HotCache;
use crate::master::MasterClient;
use crate::registration::Registration;
use crate::session_budget::SessionBudget;
use crate::{Buffers, Config, Result};

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) master: MasterClient,
    pub(crate) routes: Routes,
    pub(crate) hot_cache: Option<HotCache>,
    pub(crate) session_budget: SessionBudget,
    pub(crate) disk_reads: AtomicU64,
    /// The byte from which every put's seals are written, once there has been a put.
    seal: OnceCell<(Registration, Arc<Buffers>)>,
    pub(crate) runtime: Handle,
}

impl Shared {
    pub(crate) async fn connect(engine: Engine, master: &str, config: Config) -> Result<Arc<Self>> {
        let home = config.home.as_ref().unwrap_or(engine.address()).clone();
        let caller = ClientInfo::new(&config.tenant, &home);
        let secret = engine.secret().cloned();
        let shared = Arc::new(Self {
            master: MasterClient::connect(master, secret, caller, &config).await?,
            routes: Routes::new(engine, home),
            hot_cache: HotCache::new(&config),
            session_budget: SessionBudget::new(config.put_session_bytes),
            disk_reads: AtomicU64::new(0),
            seal: OnceCell::new(),
            runtime: Handle::current(),
            config,
        });
        tokio::spawn(send_heartbeats(Arc::downgrade(&shared)));
        Ok(shared)
    }

    /// Registers `len` new, zeroed bytes with the client's engine.
    pub(crate) async fn allocate(
        &self,
        len: usize,
    ) -> transfer_engine::Result<(Registration, Buffer)> {
        Registration::allocate(self.routes.engine(), &self.runtime, len).await
    }

    /// What to [seal](store_protocol::Prepare) a put with.
    pub(crate) async fn seal(&self) -> transfer_engine::Result<&Arc<Buffers>> {
        let seal = self.seal.get_or_try_init(async || {
            let (registration, mut byte) = self.allocate(1).await?;
            byte.copy_in(0, &[SEAL])?;
            Ok::<_, transfer_engine::Error>((registration, Arc::new(byte.into())))
        });
        Ok(&seal.await?.1)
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
        let pause = shared.master.send_heartbeat(heartbeat);
        drop(shared);
        tokio::time::sleep(pause).await;
    }
}
