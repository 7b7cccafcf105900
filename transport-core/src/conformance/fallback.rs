use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    Fence, Link, Protocol, Region, Remote, Result, SegmentDescriptor, Transport, provider::Batch,
};

/// Lets a transport that [takes](Link::takes) only some batches run the suite. As in an engine, the
/// second one has the same regions, and gets the other batches.
#[derive(Debug)]
pub struct Fallback(pub Arc<dyn Transport>, pub Arc<dyn Transport>);

#[derive(Debug)]
struct FallbackLink(Arc<dyn Link>, Arc<dyn Link>);

#[async_trait]
impl Transport for Fallback {
    fn protocol(&self) -> Protocol {
        self.0.protocol()
    }

    async fn register(&self, regions: &[Region]) -> Result<()> {
        self.0.register(regions).await?;
        self.1.register(regions).await
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.0.unregister(regions).await?;
        self.1.unregister(regions).await
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        self.0.describe(descriptor);
        self.1.describe(descriptor);
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        let second = self.1.open(remote.clone())?;
        Ok(match self.0.open(remote) {
            Ok(first) => Arc::new(FallbackLink(first, second)),
            Err(_) => second,
        })
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        self.0.fence(fence).await?;
        self.1.fence(fence).await
    }

    async fn shutdown(&self) {
        tokio::join!(self.0.shutdown(), self.1.shutdown());
    }
}

impl Link for FallbackLink {
    fn submit(&self, batch: Batch) {
        match self.0.takes(&batch) {
            true => self.0.submit(batch),
            false => self.1.submit(batch),
        }
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        self.0.update(descriptor.clone());
        self.1.update(descriptor);
    }
}
