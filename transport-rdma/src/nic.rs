//! A device in use: its address, its worker and its queue pairs.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use te_metrics::rdma::NicMetrics;
use tokio_util::task::TaskTracker;
use transport_core::{DeviceDescriptor, RailStatus, Topology};

use crate::{
    RdmaConfig,
    cache::EndpointCache,
    device::{CompletionQueue, Device, resettable::Resettable},
    endpoint::{Address, Endpoint},
    lane,
    worker::WorkerHandle,
};

/// Room for the full send queues of 128 connections, twice over.
const COMPLETIONS: usize = 1 << 16;
/// The most NICs of Mooncake peers that are remembered. Past it, the memory starts afresh.
const MAX_SPENT: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct Nic {
    pub device: Arc<Resettable>,
    pub worker: WorkerHandle,
    pub cache: Arc<EndpointCache>,
    pub metrics: NicMetrics,
    port: Mutex<PortState>,
    reading_port: Mutex<()>,
    carried: AtomicU64,
    /// Where accepted queue pairs report their keepalives. No worker is involved with them.
    pub keepalives: Arc<dyn CompletionQueue>,
    transfers: Arc<dyn CompletionQueue>,
    queue_pairs: TaskTracker,
    /// By the NIC path of a Mooncake peer: our queue pair in the last connection to it. The peer
    /// keeps that connection for longer than any link.
    spent: Mutex<HashMap<String, u32>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct PortState {
    /// The last address that the port had, or zeros. Handshakes carry the one that suits the peer.
    address: Address,
    outage: Option<String>,
}

impl Nic {
    pub(crate) fn start(
        index: usize,
        device: Arc<dyn Device>,
        config: &RdmaConfig,
        topology: &Topology,
    ) -> io::Result<Self> {
        let device = Arc::new(Resettable::new(device));
        let most = device.limits().max_completions;
        let depth = COMPLETIONS.min(most);
        let transfers = device.create_completion_queue(depth)?;
        let keepalives = config.max_accepted_queue_pairs.clamp(1, most);
        let cache = EndpointCache::new(config.max_endpoints, device.limits().max_queue_pairs);
        let cache = Arc::new(cache);
        let (name, queue) = (device.name(), transfers.clone());
        let nic = Self {
            keepalives: device.create_completion_queue(keepalives)?,
            worker: WorkerHandle::spawn(
                name,
                index,
                queue,
                depth,
                cache.clone(),
                config,
                topology,
            )?,
            metrics: NicMetrics::new(name),
            device,
            cache,
            port: Mutex::default(),
            reading_port: Mutex::default(),
            carried: AtomicU64::new(0),
            transfers,
            queue_pairs: TaskTracker::default(),
            spent: Mutex::default(),
        };
        nic.read_port(config);
        Ok(nic)
    }

    /// Asks the device how its port is, which blocks. Returns whether that is news.
    pub(crate) fn read_port(&self, config: &RdmaConfig) -> bool {
        // Held throughout, so that an older answer never replaces a newer one.
        let _in_turn = self.reading_port.lock();
        let found = Address::of(&*self.device, config, None);
        let mut port = self.port.lock();
        let before = port.clone();
        match found {
            Ok(address) => (port.address, port.outage) = (address, None),
            Err(error) => port.outage = Some(error.to_string()),
        }
        *port != before
    }

    pub(crate) fn published(&self) -> Address {
        self.port.lock().address
    }

    pub(crate) fn outage(&self) -> Option<String> {
        self.port.lock().outage.clone()
    }

    pub(crate) fn note_carried(&self, bytes: u64) {
        self.carried.fetch_add(bytes, Ordering::Relaxed);
        self.metrics.record_bytes(bytes);
    }

    pub(crate) fn status(&self) -> RailStatus {
        let mut status = RailStatus::default();
        (status.nic, status.outage) = (self.name().to_owned(), self.outage());
        status.bytes = self.carried.load(Ordering::Relaxed);
        status
    }

    pub(crate) fn name(&self) -> &str {
        self.device.name()
    }

    pub(crate) fn descriptor(&self) -> DeviceDescriptor {
        let Address { gid, lid, .. } = self.published();
        DeviceDescriptor::new(self.name().to_owned(), gid.to_string(), lid)
    }

    pub(crate) fn queue_pairs(&self) -> usize {
        self.queue_pairs.len()
    }

    pub(crate) fn spent(&self, peer_nic_path: &str) -> Option<u32> {
        self.spent.lock().get(peer_nic_path).copied()
    }

    pub(crate) fn note_spent(&self, peer_nic_path: &str, endpoint: &Endpoint) {
        let mut spent = self.spent.lock();
        if spent.len() >= MAX_SPENT {
            spent.clear();
        }
        spent.insert(peer_nic_path.to_owned(), endpoint.number());
    }

    /// An endpoint to hand to the worker.
    pub(crate) fn active_endpoint(&self, count: usize, address: Address) -> io::Result<Endpoint> {
        Endpoint::new(
            &self.transfers,
            lane::DEPTH,
            count,
            address,
            &self.queue_pairs,
        )
    }

    /// An endpoint that serves a peer, and sends only keepalives.
    pub(crate) fn passive_endpoint(&self, count: usize, address: Address) -> io::Result<Endpoint> {
        Endpoint::new(&self.keepalives, 1, count, address, &self.queue_pairs)
    }
}
