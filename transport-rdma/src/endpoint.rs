//! One end of a connection: its queue pairs, and the address that they have.

use std::{io, sync::Arc};

use te_metrics::QueuePairGuard;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    RdmaConfig,
    device::{CompletionQueue, Device, QueuePair, Route},
    gid::{self, Gid},
    pkey::Pkey,
    wire::EndpointInfo,
};

/// How a port is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Address {
    pub gid: Gid,
    gid_index: u8,
    pkey_index: u16,
    pub lid: u16,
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
        let entry = gid::choose(&port.gids, config, peer)?;
        Ok(Self {
            gid: entry.gid,
            gid_index: entry.index,
            pkey_index: Pkey::choose(device, config)?.index,
            lid: port.lid,
            mtu: port.mtu.min(config.max_mtu),
        })
    }
}

/// One end of a connection: at least one queue pair.
#[derive(Debug)]
pub(crate) struct Endpoint {
    queue_pairs: Vec<Counted>,
    address: Address,
}

#[derive(Debug)]
struct Counted {
    queue_pair: Box<dyn QueuePair>,
    _gauge: QueuePairGuard,
    _counted: TaskTrackerToken,
}

impl Endpoint {
    /// `count` queue pairs that report to `queue`. Each counts in `tracker` until it is destroyed.
    pub(crate) fn new(
        queue: &Arc<dyn CompletionQueue>,
        depth: usize,
        count: usize,
        address: Address,
        tracker: &TaskTracker,
    ) -> io::Result<Self> {
        let create = |_| {
            Ok(Counted {
                queue_pair: queue.clone().create_queue_pair(depth)?,
                _gauge: QueuePairGuard::new(),
                _counted: tracker.token(),
            })
        };
        Ok(Self {
            queue_pairs: (0..count).map(create).collect::<io::Result<_>>()?,
            address,
        })
    }

    pub(crate) fn width(&self) -> usize {
        self.queue_pairs.len()
    }

    /// That of the first queue pair.
    pub(crate) fn number(&self) -> u32 {
        self.queue_pairs[0].queue_pair.number()
    }

    pub(crate) fn queue_pair(&mut self, index: usize) -> &mut dyn QueuePair {
        &mut *self.queue_pairs[index].queue_pair
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        (self.queue_pairs.iter_mut()).try_for_each(|own| own.queue_pair.flush())
    }

    /// What the other end needs to know, if this end starts at packet number `psn`.
    pub(crate) fn info(&self, psn: u32) -> EndpointInfo {
        let queue_pairs = self.queue_pairs.iter();
        EndpointInfo {
            gid: self.address.gid,
            lid: self.address.lid,
            queue_pairs: queue_pairs.map(|own| own.queue_pair.number()).collect(),
            psn,
            mtu: self.address.mtu,
        }
    }

    pub(crate) fn connect_to(&mut self, peer: &EndpointInfo, psn: u32) -> io::Result<()> {
        let mut pairs = self.queue_pairs.iter_mut().zip(&peer.queue_pairs);
        pairs.try_for_each(|(own, &peer_queue_pair)| {
            own.queue_pair.connect(&Route {
                gid_index: self.address.gid_index,
                pkey_index: self.address.pkey_index,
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
