use std::{
    collections::BTreeMap,
    panic,
    sync::{Arc, Weak},
    time::Instant,
};

use futures::future::try_join_all;
use parking_lot::{Mutex, RwLock};
use tokio::{runtime::Handle, sync::watch, task::JoinHandle};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use transport_core::{Error, Faults, Identity, Result};

use crate::{
    RdmaConfig,
    acceptor::Acceptor,
    link::{LinkId, LinkState},
    nic::Nic,
    preferences::Preferences,
    registry::Registry,
    worker::Command,
};

/// What the transport shares with its links.
#[derive(Debug)]
pub(crate) struct Node {
    pub identity: Identity,
    pub config: RdmaConfig,
    pub nics: Vec<Nic>,
    pub acceptor: Acceptor,
    pub registry: Registry,
    pub preferences: Preferences,
    pub faults: RwLock<Faults>,
    pub open_links: Mutex<BTreeMap<LinkId, Weak<LinkState>>>,
    pub descriptor_changes: watch::Sender<()>,
    pub runtime: Handle,
    pub links: TaskTracker,
    pub closing: CancellationToken,
}

impl Node {
    /// Runs `call` on a thread that may block, as most verbs do.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let node = self.clone();
        joined(self.runtime.spawn_blocking(move || call(&node))).await
    }

    pub(crate) fn tell_workers(&self, command: impl Fn() -> Command) {
        self.nics.iter().for_each(|nic| nic.worker.send(command()));
    }

    pub(crate) fn open_links(&self) -> Vec<Arc<LinkState>> {
        let links = self.open_links.lock();
        links.values().filter_map(Weak::upgrade).collect()
    }

    /// Has every path act on a change to a port or to the injected faults.
    pub(crate) fn review_paths(&self) {
        self.tell_workers(|| Command::Review);
        self.open_links().iter().for_each(|link| link.retry_paths());
    }

    async fn keep_alive(self: &Arc<Self>) -> Result<()> {
        let interval = self.config.keepalive_interval;
        while self.outlasts(interval).await {
            let round = |node: &Self| {
                node.acceptor.keep_alive(node, Instant::now());
                // An event can come before the port shows the change, and no other may follow.
                let down = node.nics.iter().filter(|nic| nic.outage().is_some());
                down.for_each(|nic| node.check_port(nic));
            };
            self.blocking(round).await?;
        }
        Ok(())
    }

    /// Looks after ports and peers until shutdown, and then takes everything down.
    pub(crate) async fn tend(self: Arc<Self>) -> Result<()> {
        let watches = try_join_all((0..self.nics.len()).map(|index| self.watch(index)));
        tokio::try_join!(watches, self.keep_alive())?;
        self.blocking(|node| node.acceptor.close()).await?;
        self.links.close();
        self.links.wait().await;
        let release = |node: &Self| {
            node.nics.iter().for_each(|nic| nic.worker.stop());
            node.registry.close();
        };
        self.blocking(release).await
    }
}

pub(crate) async fn joined<T>(task: JoinHandle<T>) -> Result<T> {
    task.await.map_err(|error| match error.try_into_panic() {
        Ok(payload) => panic::resume_unwind(payload),
        Err(_cancelled) => Error::Closed,
    })
}
