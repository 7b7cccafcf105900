//! A device in use: its address, its worker and its queue pairs.

use std::{
    collections::HashMap,
    io,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use parking_lot::Mutex;
use te_metrics::QueuePairGuard;
use transport_core::DeviceDescriptor;

use crate::{
    RdmaConfig,
    device::{CompletionQueue, Device, QueuePair, Route},
    gid::{self, Gid},
    lane,
    tally::{Tally, Ticket},
    wire::Offer,
    worker::WorkerHandle,
};

/// Room for the full send queues of 128 connections, twice over.
const COMPLETIONS: usize = 1 << 16;
/// The most NICs of Mooncake peers that are remembered. Past it, the memory starts afresh.
const MAX_SPENT: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct Nic {
    pub device: Arc<dyn Device>,
    pub worker: WorkerHandle,
    /// The address at start. Handshakes carry the present one.
    pub published: Address,
    /// Where accepted queue pairs report their keepalives. No worker is involved with them.
    pub keepalives: Arc<dyn CompletionQueue>,
    transfers: Arc<dyn CompletionQueue>,
    queue_pairs: Tally,
    /// By the NIC path of a Mooncake peer: our queue pair in the last connection to it. The peer
    /// keeps that connection for longer than any link.
    spent: Mutex<HashMap<String, u32>>,
}

impl Nic {
    pub(crate) fn start(
        index: usize,
        device: Arc<dyn Device>,
        config: &RdmaConfig,
    ) -> io::Result<Self> {
        let published = Address::of(&*device, config, None)?;
        let most = device.limits().max_completions;
        let depth = COMPLETIONS.min(most);
        let transfers = device.create_completion_queue(depth)?;
        let keepalives = config.max_accepted_queue_pairs.clamp(1, most);
        Ok(Self {
            keepalives: device.create_completion_queue(keepalives)?,
            worker: WorkerHandle::spawn(device.name(), index, transfers.clone(), depth, config)?,
            device,
            published,
            transfers,
            queue_pairs: Tally::default(),
            spent: Mutex::default(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        self.device.name()
    }

    pub(crate) fn descriptor(&self) -> DeviceDescriptor {
        let Address { gid, lid, .. } = self.published;
        DeviceDescriptor::new(self.name().to_owned(), gid.to_string(), lid)
    }

    pub(crate) fn queue_pairs(&self) -> usize {
        self.queue_pairs.count()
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
        self.endpoint(&self.transfers, lane::DEPTH, count, address)
    }

    /// An endpoint that serves a peer, and sends only keepalives.
    pub(crate) fn passive_endpoint(&self, count: usize, address: Address) -> io::Result<Endpoint> {
        self.endpoint(&self.keepalives, 1, count, address)
    }

    fn endpoint(
        &self,
        queue: &Arc<dyn CompletionQueue>,
        depth: usize,
        count: usize,
        address: Address,
    ) -> io::Result<Endpoint> {
        let create = |_| {
            Ok(Counted {
                queue_pair: queue.clone().create_queue_pair(depth)?,
                _gauge: QueuePairGuard::new(),
                _ticket: self.queue_pairs.ticket(),
            })
        };
        Ok(Endpoint {
            queue_pairs: (0..count).map(create).collect::<io::Result<_>>()?,
            address,
        })
    }
}

/// How a port is reached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    gid: Gid,
    gid_index: u8,
    lid: u16,
    mtu: u32,
}

impl Address {
    /// The address that `device` has now, for talking to `peer`.
    pub(crate) fn of(
        device: &dyn Device,
        config: &RdmaConfig,
        peer: Option<Gid>,
    ) -> io::Result<Self> {
        let port = device.port()?;
        let entry = gid::choose(&port.gids, config.gid_index, peer)?;
        Ok(Self {
            gid: entry.gid,
            gid_index: entry.index,
            lid: port.lid,
            mtu: port.mtu.min(config.max_mtu),
        })
    }
}

/// One end of a path: at least one queue pair. We post only on the first, which it dereferences
/// to. The rest are there because Mooncake wants them, and may post to them.
#[derive(Debug)]
pub(crate) struct Endpoint {
    queue_pairs: Vec<Counted>,
    address: Address,
}

#[derive(Debug)]
struct Counted {
    queue_pair: Box<dyn QueuePair>,
    _gauge: QueuePairGuard,
    _ticket: Ticket,
}

impl Endpoint {
    /// What the other end needs to know, if this end starts at packet number `psn`.
    pub(crate) fn offer(&self, psn: u32) -> Offer {
        let queue_pairs = self.queue_pairs.iter();
        Offer {
            gid: self.address.gid,
            lid: self.address.lid,
            queue_pairs: queue_pairs.map(|own| own.queue_pair.number()).collect(),
            psn,
            mtu: self.address.mtu,
        }
    }

    pub(crate) fn connect_to(&mut self, peer: &Offer, psn: u32) -> io::Result<()> {
        let mut pairs = self.queue_pairs.iter_mut().zip(&peer.queue_pairs);
        pairs.try_for_each(|(own, &peer_queue_pair)| {
            own.queue_pair.connect(&Route {
                gid_index: self.address.gid_index,
                mtu: self.address.mtu.min(peer.mtu),
                psn,
                peer_gid: peer.gid,
                peer_lid: peer.lid,
                peer_queue_pair,
                peer_psn: peer.psn,
            })
        })
    }
}

impl Deref for Endpoint {
    type Target = dyn QueuePair;

    fn deref(&self) -> &Self::Target {
        &*self.queue_pairs[0].queue_pair
    }
}

impl DerefMut for Endpoint {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.queue_pairs[0].queue_pair
    }
}
