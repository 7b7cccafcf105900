use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use transport_core::{
    Error, Fence, Identity, Link, Protocol, Region, Remote, Result, SegmentDescriptor, Transport,
    provider::behind_default_streams,
};

use crate::{TcpConfig, initiator::TcpLink, target::Target};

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
        let listener = te_net::listen(config.listen).map_err(cannot_listen)?;
        let local_addr = listener.local_addr().map_err(cannot_listen)?;
        te_net::auth::warn_if_exposed(local_addr, config.secret.as_ref());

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
        self.tasks.check_running()?;
        self.target.offers.add(regions)
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        self.target.offers.withdraw(regions).await
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        descriptor.announce(Protocol::Tcp);
        if !self.local_addr.ip().to_canonical().is_unspecified() {
            descriptor.tcp_data_host = self.local_addr.ip().to_string();
        }
        descriptor.tcp_data_port = self.local_addr.port();
        descriptor.tcp_proto_version = 2;
        if descriptor.buffers.is_empty() {
            descriptor.buffers = self.target.offers.describe();
        }
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        self.tasks.check_running()?;
        TcpLink::open(&remote, &self.config, &self.tasks).map(behind_default_streams)
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        self.target.roster.fence(fence).await;
        Ok(())
    }

    async fn shutdown(&self) {
        self.tasks.stop.cancel();
        self.tasks.tracker.close();
        self.tasks.tracker.wait().await;
        self.target.offers.clear().await;
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        self.tasks.stop.cancel();
    }
}

/// The tasks of one transport, which end together.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub(crate) fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    fn check_running(&self) -> Result<()> {
        match self.stop.is_cancelled() {
            true => Err(Error::Closed),
            false => Ok(()),
        }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_on(task, &self.runtime);
    }

    pub(crate) fn spawn_on(
        &self,
        task: impl Future<Output = ()> + Send + 'static,
        runtime: &Handle,
    ) {
        // A child, so that tasks do not share one token's lock each time they are polled.
        let task = self.stop.child_token().run_until_cancelled_owned(task);
        self.tracker.spawn_on(task, runtime);
    }
}
