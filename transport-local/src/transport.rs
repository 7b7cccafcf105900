use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use transport_core::{
    Error, Faults, Fence, Identity, Link, PathStatus, Protocol, RailStatus, Region, Remote, Result,
    SegmentDescriptor, Transport, provider::behind_default_streams,
};

use crate::{
    LocalConfig,
    errors::unsupported,
    initiator::{LocalLink, Peer},
    target::Target,
    wire::Address,
};

/// The same-host [`Transport`]. It runs on the tokio runtime that bound it, and stops when dropped.
///
/// The local side of a request need not be registered.
#[derive(Debug)]
pub struct LocalTransport {
    config: LocalConfig,
    target: Arc<Target>,
}

impl LocalTransport {
    /// Starts serving. Fails as [`Unsupported`](Error::Unsupported) where a sandbox, or a kernel
    /// before Linux 5.3, refuses what that takes.
    pub async fn bind(identity: &Identity, config: LocalConfig) -> Result<Self> {
        let target = Target::start(Address::of(identity.incarnation), &config);
        let target = target.map_err(|cause| {
            unsupported(format!(
                "this process gets no Unix socket or no pidfd: {cause}"
            ))
        })?;
        Ok(Self { config, target })
    }

    fn carrier(&self) -> Option<&dyn Transport> {
        self.config.carrier.as_deref()
    }

    fn carrier_for(&self, what: &str) -> Result<&dyn Transport> {
        let lack = || Error::Invalid(format!("local takes no {what}"));
        self.carrier().ok_or_else(lack)
    }
}

#[async_trait]
impl Transport for LocalTransport {
    fn protocol(&self) -> Protocol {
        Protocol::Local
    }

    async fn register(&self, regions: &[Region]) -> Result<()> {
        let _running = self.target.tasks.enter()?;
        self.target.offers.add(regions)?;
        if let Some(carrier) = self.carrier()
            && let Err(error) = carrier.register(regions).await
        {
            self.target.offers.withdraw(regions).await?;
            return Err(error);
        }
        Ok(())
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.target.offers.withdraw(regions).await?;
        match self.carrier() {
            Some(carrier) => carrier.unregister(regions).await,
            None => Ok(()),
        }
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        if let Some(carrier) = self.carrier() {
            carrier.describe(descriptor);
        }
        let (buffers, shared) = self.target.offers.describe();
        descriptor.shared = Some(shared);
        if descriptor.buffers.is_empty() {
            descriptor.buffers = buffers;
        }
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        let _running = self.target.tasks.enter()?;
        let peer = Peer::open(&remote, &self.config, &self.target);
        let carrier = self.carrier().map(|carrier| carrier.open(remote));
        match (peer, carrier.transpose()?) {
            (Ok(peer), carrier) => Ok(behind_default_streams(LocalLink { peer, carrier })),
            (Err(lack), carrier) => carrier.ok_or(lack),
        }
    }

    async fn accept(&self, message: Value) -> Result<Value> {
        self.carrier_for("handshake")?.accept(message).await
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        self.target.offers.fence(fence).await;
        match self.carrier() {
            Some(carrier) => carrier.fence(fence).await,
            None => Ok(()),
        }
    }

    fn queue_pairs(&self) -> usize {
        self.carrier().map_or(0, Transport::queue_pairs)
    }

    fn paths(&self) -> Vec<PathStatus> {
        self.carrier().map_or_else(Vec::new, Transport::paths)
    }

    fn rails(&self) -> Vec<RailStatus> {
        self.carrier().map_or_else(Vec::new, Transport::rails)
    }

    fn inject(&self, faults: Faults) -> Result<()> {
        self.carrier_for("injected faults")?.inject(faults)
    }

    async fn shutdown(&self) {
        self.target.tasks.stop();
        if let Some(carrier) = self.carrier() {
            carrier.shutdown().await;
        }
        self.target.tasks.ended().await;
        self.target.offers.clear();
    }
}

impl Drop for LocalTransport {
    fn drop(&mut self) {
        self.target.tasks.stop();
        self.target.offers.clear();
    }
}
