use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use te_net::{Admission, Listener};
use transport_core::{
    Error, Fence, Identity, Link, Protocol, Region, Remote, Result, SegmentDescriptor, Transport,
    provider::{Tasks, behind_default_streams},
};

use crate::{
    TcpConfig,
    initiator::TcpLink,
    target::{DATA_PORT, Target},
};

/// The TCP [`Transport`]. It runs on the tokio runtime that bound it, and stops when dropped.
///
/// The local side of a request need not be registered.
#[derive(Debug)]
pub struct TcpTransport {
    config: TcpConfig,
    local_addr: SocketAddr,
    target: Arc<Target>,
    tasks: Tasks,
}

impl TcpTransport {
    /// Starts serving on `config.listen`.
    pub async fn bind(identity: &Identity, config: TcpConfig) -> Result<Self> {
        config.validate()?;
        let cannot_listen = |cause| Error::io(format!("listen on {}", config.listen), cause);
        let admission = Admission::new(&config.secret, &config.trusted_networks);
        let listener = Listener::bind(DATA_PORT, config.listen, admission).await;
        let listener = listener.map_err(cannot_listen)?;
        let local_addr = listener.local_addr().map_err(cannot_listen)?;

        let tasks = Tasks::new();
        let target = Arc::new(Target::new(identity.incarnation, &config));
        tasks.spawn(target.clone().serve(listener, tasks.clone()));
        Ok(Self {
            config,
            local_addr,
            target,
            tasks,
        })
    }

    /// The data port.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }
}

#[async_trait]
impl Transport for TcpTransport {
    fn protocol(&self) -> Protocol {
        Protocol::Tcp
    }

    async fn register(&self, regions: &[Region]) -> Result<()> {
        let _running = self.tasks.enter()?;
        self.target.shared.offers.add(regions)
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.target.shared.offers.withdraw(regions).await
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        descriptor.announce(Protocol::Tcp);
        if !self.local_addr.ip().to_canonical().is_unspecified() {
            descriptor.tcp_data_host = self.local_addr.ip().to_string();
        }
        descriptor.tcp_data_port = self.local_addr.port();
        descriptor.tcp_proto_version = 2;
        if descriptor.buffers.is_empty() {
            descriptor.buffers = self.target.shared.offers.describe();
        }
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        let _running = self.tasks.enter()?;
        TcpLink::open(&remote, &self.config, &self.tasks).map(behind_default_streams)
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        self.target.connections.fence(fence).await;
        Ok(())
    }

    async fn shutdown(&self) {
        self.tasks.stop();
        self.tasks.ended().await;
        self.target.shared.offers.clear().await;
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        self.tasks.stop();
    }
}
