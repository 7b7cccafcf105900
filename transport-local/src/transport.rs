use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use transport_core::{
    Error, Faults, Fence, Identity, Link, PathStatus, Protocol, RailStatus, Region, Remote, Result,
    SegmentDescriptor, Transport,
};

use crate::{
    LocalConfig,
    reader::{LocalLink, Reader},
    target::Target,
    tasks::Tasks,
    wire::Address,
};

/// The same-host [`Transport`]. It runs on the tokio runtime that bound it, and stops when dropped.
///
/// The local side of a read need not be registered.
#[derive(Debug)]
pub struct LocalTransport {
    config: LocalConfig,
    target: Arc<Target>,
    tasks: Tasks,
}

impl LocalTransport {
    /// Starts serving. Fails as [`Unsupported`](Error::Unsupported) where a sandbox, or a kernel
    /// before Linux 5.3, refuses what that takes.
    pub async fn bind(identity: &Identity, config: LocalConfig) -> Result<Self> {
        let (address, tasks) = (Address::of(identity.incarnation), Tasks::new());
        let target = Target::start(address, config.secret.clone(), &tasks);
        let target = target.map_err(|cause| Error::Unsupported {
            protocol: Protocol::Local,
            reason: format!("this process gets no Unix socket or no pidfd: {cause}"),
        })?;
        Ok(Self {
            config,
            target,
            tasks,
        })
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
        let _running = self.tasks.enter()?;
        self.target.add(regions)?;
        if let Some(carrier) = self.carrier()
            && let Err(error) = carrier.register(regions).await
        {
            self.target.withdraw(regions)?;
            return Err(error);
        }
        Ok(())
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.target.withdraw(regions)?;
        match self.carrier() {
            Some(carrier) => carrier.unregister(regions).await,
            None => Ok(()),
        }
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        if let Some(carrier) = self.carrier() {
            carrier.describe(descriptor);
        }
        let (buffers, shared) = self.target.describe();
        descriptor.shared = Some(shared);
        if descriptor.buffers.is_empty() {
            descriptor.buffers = buffers;
        }
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        let _running = self.tasks.enter()?;
        let reader = Reader::open(&remote, &self.config, &self.tasks);
        let carrier = self.carrier().map(|carrier| carrier.open(remote));
        match (reader, carrier.transpose()?) {
            (Ok(reader), carrier) => Ok(Arc::new(LocalLink { reader, carrier })),
            (Err(lack), carrier) => carrier.ok_or(lack),
        }
    }

    async fn accept(&self, message: Value) -> Result<Value> {
        self.carrier_for("handshake")?.accept(message).await
    }

    /// A link with a token maps nothing, so only the carrier has any to shut out.
    async fn fence(&self, fence: Fence) -> Result<()> {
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
        self.tasks.stop();
        if let Some(carrier) = self.carrier() {
            carrier.shutdown().await;
        }
        self.tasks.ended().await;
        self.target.clear();
    }
}

impl Drop for LocalTransport {
    fn drop(&mut self) {
        self.tasks.stop();
        self.target.clear();
    }
}
