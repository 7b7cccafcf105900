use std::sync::Arc;

use async_trait::async_trait;
use transport_core::{
    Fence, Identity, Link, Protocol, Region, Remote, Result, SegmentDescriptor, Transport,
    provider::behind_default_streams,
};

use crate::{
    LocalConfig, errors::unsupported, initiator::LocalLink, target::Target, wire::Address,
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
    /// Starts serving. Fails as [`Unsupported`](transport_core::Error::Unsupported) where a
    /// sandbox, or a kernel before Linux 5.3, refuses what that takes.
    pub async fn bind(identity: &Identity, config: LocalConfig) -> Result<Self> {
        let target = Target::start(Address::of(identity.incarnation), &config);
        let target = target.map_err(|cause| {
            unsupported(format!(
                "this process gets no Unix socket or no pidfd: {cause}"
            ))
        })?;
        Ok(Self { config, target })
    }
}

#[async_trait]
impl Transport for LocalTransport {
    fn protocol(&self) -> Protocol {
        Protocol::Local
    }

    async fn register(&self, regions: &[Region]) -> Result<()> {
        let _running = self.target.tasks.enter()?;
        self.target.offers.add(regions)
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.target.offers.withdraw(regions).await
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        let (buffers, shared) = self.target.offers.describe();
        descriptor.shared = Some(shared);
        if descriptor.buffers.is_empty() {
            descriptor.buffers = buffers;
        }
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        let _running = self.target.tasks.enter()?;
        LocalLink::open(&remote, &self.config, &self.target).map(behind_default_streams)
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        self.target.offers.fence(fence).await;
        Ok(())
    }

    async fn shutdown(&self) {
        self.target.tasks.stop();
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
