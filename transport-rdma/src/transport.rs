use std::{io, sync::Arc, time::Instant};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use te_metrics::Registration;
use tokio::{runtime::Handle, sync::watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use transport_core::{
    Error, Faults, Fence, Identity, Link, PathStatus, Protocol, RailStatus, Region, Remote, Result,
    SegmentDescriptor, Transport, copy::after_default_streams, provider::behind_default_streams,
};

use crate::{
    RdmaConfig,
    acceptor::Acceptor,
    device::{
        Device,
        verbs::{self, VerbsDevice},
    },
    link::RdmaLink,
    nic::Nic,
    nic_set::MAX_NICS,
    node::{Node, joined},
    preferences::Preferences,
    registry::Registry,
};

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
            return crate::simulated::transport(identity, config, 1, std::time::Duration::ZERO);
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

    /// Tells when a port has come up. The descriptor may then have another address or matrix, or
    /// after a device's reset other keys.
    pub fn descriptor_changes(&self) -> watch::Receiver<()> {
        self.node.descriptor_changes.subscribe()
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

    /// The NUMA nodes that the NICs are on.
    pub fn numa_nodes(&self) -> Vec<u32> {
        self.node.preferences.nodes_with_nics()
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
        let topology = config.topology();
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

        let devices = nics.iter().map(|nic| nic.device.clone() as _).collect();
        let node = Arc::new(Node {
            registry: Registry::new(devices, &config),
            preferences: Preferences::new(names, topology, config.priority_matrix.clone()),
            faults: RwLock::new(config.faults.clone()),
            open_links: Mutex::default(),
            descriptor_changes: watch::Sender::default(),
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
            node.preferences.learn(&regions);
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
        descriptor.priority_matrix = self.node.preferences.matrix();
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
