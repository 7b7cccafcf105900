use std::{
    collections::BTreeMap,
    io, panic,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use te_metrics::Registration;
use tokio::{runtime::Handle, task::JoinHandle, time};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use transport_core::{
    Error, Faults, Fence, Identity, Link, PathStatus, Protocol, RailStatus, Region, Remote, Result,
    SegmentDescriptor, Topology, Transport, copy::after_default_streams,
    provider::behind_default_streams,
};

use crate::{
    RdmaConfig,
    acceptor::Acceptor,
    device::{
        Device,
        verbs::{self, VerbsDevice},
    },
    link::{LinkId, LinkState, RdmaLink},
    nic::Nic,
    placement::Placement,
    registry::Registry,
    worker::Order,
};

/// The most NICs that are used, on this node and of a peer.
pub(crate) const MAX_NICS: usize = 64;
/// How often the devices are asked for their events.
const EVENT_INTERVAL: Duration = Duration::from_millis(100);

/// One-sided reads and writes over all of a node's RDMA devices.
///
/// Each device has a thread that moves the data. Handshakes and deadlines run on the Tokio runtime
/// that the transport was made in, which must keep running.
///
/// A call to `register`, `unregister` or `fence` takes effect even if its future is dropped after
/// the first poll. Dropping the transport shuts it down in the background.
#[derive(Debug)]
pub struct RdmaTransport {
    node: Arc<Node>,
    closed: CancellationToken,
}

impl RdmaTransport {
    /// Opens the devices, which blocks for some milliseconds each. Call it inside a Tokio runtime.
    ///
    /// A device whose port is down is used once it comes up, provided that another one is up now.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if libibverbs is missing, no device is usable, or a named one does not
    /// exist.
    /// [`Error::Invalid`] if a setting is out of range, or a fault names a device not in use.
    pub fn new(identity: Identity, config: RdmaConfig) -> Result<Self> {
        config.validate()?;
        #[cfg(feature = "simulated")]
        if config.devices == [crate::simulated::NULL_DEVICE] {
            return crate::simulated::transport(identity, config, 1, Duration::ZERO);
        }
        let open = |name: String| {
            let device = VerbsDevice::open(&name, &config);
            (name, device.map(|device| Arc::new(device) as _))
        };
        let devices = select(present()?, &config)?.into_iter().map(open);
        Self::on_devices(identity, config.clone(), devices)
    }

    /// Answers a message that a peer sent through its [`Handshake`](transport_core::Handshake).
    pub async fn accept(&self, message: Value) -> Result<Value> {
        let answer = |node: &Node| node.acceptor.answer(node, message);
        self.node.blocking(answer).await
    }

    /// How many queue pairs the transport holds, draining ones included.
    pub fn queue_pairs(&self) -> usize {
        self.node.nics.iter().map(Nic::queue_pairs).sum()
    }

    /// The paths between NICs of every open link.
    pub fn paths(&self) -> Vec<PathStatus> {
        let links = self.node.open_links();
        links.iter().flat_map(|link| link.statuses()).collect()
    }

    /// The local NICs.
    pub fn rails(&self) -> Vec<RailStatus> {
        self.node.nics.iter().map(Nic::status).collect()
    }

    /// Replaces the failures that are injected. After an error the earlier ones stay.
    pub fn inject(&self, faults: Faults) -> Result<()> {
        admit_faults(&faults, &self.node.nics)?;
        *self.node.faults.write() = faults;
        for link in self.node.open_links() {
            link.warn_of_unknown_nics();
        }
        self.node.review_paths();
        let node = self.node.clone();
        (self.node.runtime).spawn_blocking(move || node.acceptor.review(&node));
        Ok(())
    }

    pub(crate) fn on_devices(
        identity: Identity,
        config: RdmaConfig,
        devices: impl IntoIterator<Item = (String, io::Result<Arc<dyn Device>>)>,
    ) -> Result<Self> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::Invalid("make the RDMA transport inside a Tokio runtime".into()))?;
        let (mut nics, mut unusable) = (Vec::new(), Vec::new());
        let topology = Topology::discover();
        for (name, device) in devices {
            match device.and_then(|device| Nic::start(nics.len(), device, &config, &topology)) {
                Ok(nic) => nics.push(nic),
                Err(error) => unusable.push(format!("{name}: {error}")),
            }
        }
        let outage = |nic: &Nic| Some(format!("{}: {}", nic.name(), nic.outage()?));
        let down: Vec<_> = nics.iter().filter_map(outage).collect();
        if down.len() == nics.len() {
            let reasons = [unusable, down].concat().join("; ");
            return Err(unsupported(format!("no device is usable ({reasons})")));
        }
        for reason in unusable {
            tracing::warn!(reason, "an RDMA device is left out");
        }
        for reason in down {
            tracing::warn!(reason, "an RDMA port is down");
        }
        admit_faults(&config.faults, &nics)?;
        let names = nics.iter().map(|nic| nic.name().to_owned()).collect();

        let devices = nics.iter().map(|nic| nic.device.clone()).collect();
        let node = Arc::new(Node {
            registry: Registry::new(devices, &config),
            placement: Placement::new(names, topology, config.priority_matrix.clone()),
            faults: RwLock::new(config.faults.clone()),
            open_links: Mutex::default(),
            acceptor: Acceptor::default(),
            links: TaskTracker::new(),
            closing: CancellationToken::new(),
            identity,
            config,
            nics,
            runtime,
        });
        let closed = CancellationToken::new();
        let (tended, when_done) = (node.clone(), closed.clone().drop_guard());
        node.runtime.spawn(async move {
            let _when_done = when_done;
            tended.tend().await
        });
        Ok(Self { node, closed })
    }
}

#[async_trait]
impl Transport for RdmaTransport {
    fn protocol(&self) -> Protocol {
        Protocol::Rdma
    }

    async fn register(&self, regions: &[Region]) -> Result<()> {
        // A peer's writes reach a GPU unseen, so this is the last chance to wait for its kernels.
        after_default_streams(regions).await?;
        let (regions, started) = (regions.to_vec(), Instant::now());
        let register = move |node: &Node| {
            node.placement.learn(&regions);
            node.registry.register(&regions)
        };
        self.node.blocking(register).await??;
        te_metrics::record_registration(Registration::Register, started.elapsed());
        Ok(())
    }

    async fn unregister(&self, regions: &[Region]) -> Result<()> {
        let (node, regions, started) = (self.node.clone(), regions.to_vec(), Instant::now());
        let task = self.node.runtime.spawn(async move {
            let pins = node.registry.withdraw(&regions).await?;
            node.blocking(|_| drop(pins)).await
        });
        joined(task).await??;
        te_metrics::record_registration(Registration::Unregister, started.elapsed());
        Ok(())
    }

    fn describe(&self, descriptor: &mut SegmentDescriptor) {
        let nics = &self.node.nics;
        descriptor.announce(Protocol::Rdma);
        descriptor.devices = nics.iter().map(Nic::descriptor).collect();
        descriptor.buffers = self.node.registry.buffers();
        descriptor.priority_matrix = self.node.placement.matrix();
    }

    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>> {
        if self.node.closing.is_cancelled() {
            return Err(Error::Closed);
        }
        RdmaLink::open(&self.node, remote).map(behind_default_streams)
    }

    async fn fence(&self, fence: Fence) -> Result<()> {
        let fence = move |node: &Node| node.acceptor.fence(fence);
        self.node.blocking(fence).await
    }

    async fn shutdown(&self) {
        self.node.closing.cancel();
        self.closed.cancelled().await;
    }
}

impl Drop for RdmaTransport {
    fn drop(&mut self) {
        self.node.closing.cancel();
    }
}

/// What the transport shares with its links.
#[derive(Debug)]
pub(crate) struct Node {
    pub identity: Identity,
    pub config: RdmaConfig,
    pub nics: Vec<Nic>,
    acceptor: Acceptor,
    pub registry: Registry,
    pub placement: Placement,
    pub faults: RwLock<Faults>,
    pub open_links: Mutex<BTreeMap<LinkId, Weak<LinkState>>>,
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

    pub(crate) fn tell_workers(&self, order: impl Fn() -> Order) {
        self.nics.iter().for_each(|nic| nic.worker.send(order()));
    }

    fn open_links(&self) -> Vec<Arc<LinkState>> {
        let links = self.open_links.lock();
        links.values().filter_map(Weak::upgrade).collect()
    }

    /// Has every path act on a change to a port or to the injected faults.
    fn review_paths(&self) {
        self.tell_workers(|| Order::Review);
        self.open_links().iter().for_each(|link| link.retry_paths());
    }

    /// Reads a port again, which blocks.
    fn check_port(&self, nic: &Nic) {
        if nic.read_port(&self.config) {
            let (device, gid) = (nic.name(), nic.descriptor().gid);
            match nic.outage() {
                Some(reason) => tracing::warn!(device, reason, "an RDMA port is down"),
                None => tracing::info!(device, gid, "an RDMA port is up"),
            }
            self.review_paths();
        }
    }

    async fn watch_ports(self: &Arc<Self>) -> Result<()> {
        while (time::timeout(EVENT_INTERVAL, self.closing.cancelled()).await).is_err() {
            for (index, nic) in self.nics.iter().enumerate() {
                if nic.device.has_port_changed() {
                    (self.blocking(move |node| node.check_port(&node.nics[index]))).await?;
                }
            }
        }
        Ok(())
    }

    async fn keep_alive(self: &Arc<Self>) -> Result<()> {
        let interval = self.config.keepalive_interval;
        while (time::timeout(interval, self.closing.cancelled()).await).is_err() {
            let round = |node: &Self| {
                node.acceptor.keep_alive(&node.nics);
                // An event can come before the port shows the change, and no other may follow.
                let down = node.nics.iter().filter(|nic| nic.outage().is_some());
                down.for_each(|nic| node.check_port(nic));
            };
            self.blocking(round).await?;
        }
        Ok(())
    }

    /// Looks after ports and peers until shutdown, and then takes everything down.
    async fn tend(self: Arc<Self>) -> Result<()> {
        tokio::try_join!(self.watch_ports(), self.keep_alive())?;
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

async fn joined<T>(task: JoinHandle<T>) -> Result<T> {
    task.await.map_err(|error| match error.try_into_panic() {
        Ok(payload) => panic::resume_unwind(payload),
        Err(_cancelled) => Error::Closed,
    })
}

/// Checks that `faults` names only NICs in use, and says in the log that it applies.
fn admit_faults(faults: &Faults, nics: &[Nic]) -> Result<()> {
    let names: Vec<_> = nics.iter().map(Nic::name).collect();
    let is_known = |nic: &str| names.iter().any(|name| name.eq_ignore_ascii_case(nic));
    if let Some((unknown, _)) = faults.nics().find(|(local, _)| !is_known(local)) {
        let names = names.join(", ");
        return Err(Error::Invalid(format!(
            "cannot inject a fault on {unknown:?}; this node's devices are {names}"
        )));
    }
    if !faults.is_empty() {
        tracing::warn!(%faults, "RDMA faults are injected");
    }
    Ok(())
}

pub(crate) fn present() -> Result<Vec<String>> {
    verbs::load().map_err(|error| {
        let advice = "for RDMA, install the packages libibverbs1 and ibverbs-providers";
        unsupported(format!("libibverbs cannot be loaded ({error}); {advice}"))
    })?;
    verbs::device_names().map_err(|error| unsupported(format!("cannot list the devices: {error}")))
}

/// The devices that `config` names, or all if it names none.
pub(crate) fn select(mut present: Vec<String>, config: &RdmaConfig) -> Result<Vec<String>> {
    let wanted = match &config.priority_matrix {
        Some(matrix) if config.devices.is_empty() => matrix.nics(),
        _ => config.devices.clone(),
    };
    if present.is_empty() {
        return Err(unsupported("this host has no RDMA device".into()));
    }
    if let Some(missing) = wanted.iter().find(|name| !present.contains(name)) {
        let present = present.join(", ");
        return Err(unsupported(format!(
            "this host has no device {missing:?}; it has {present}"
        )));
    }
    present.retain(|name| wanted.is_empty() || wanted.contains(name));
    if present.len() > MAX_NICS {
        return Err(unsupported(format!(
            "at most {MAX_NICS} devices can be used; name the ones to use"
        )));
    }
    Ok(present)
}

fn unsupported(reason: String) -> Error {
    Error::Unsupported {
        protocol: Protocol::Rdma,
        reason,
    }
}
