//! What the transport needs of a NIC, and nothing more.
//!
//! Everything above these traits runs unchanged on real verbs, on a simulated fabric and on a
//! device that does nothing.

#[cfg(any(test, feature = "simulated"))]
#[allow(unsafe_code)]
pub(crate) mod null;
pub(crate) mod resettable;
#[cfg(test)]
#[allow(unsafe_code)]
pub(crate) mod sim;
#[cfg(any(test, feature = "simulated"))]
mod soft;
#[allow(unsafe_code)]
pub(crate) mod verbs;

use std::{fmt, io, ops::Range, os::fd::BorrowedFd, sync::Arc, time::Duration};

use transport_core::{Operation, Region};

use crate::gid::{Gid, GidEntry};

/// The most local ranges in one work request. On mlx5 a fifth would make the send queue larger.
const MAX_GATHER: usize = 4;

/// One port of a NIC. Every method may block for milliseconds, so no worker calls them.
pub(crate) trait Device: fmt::Debug + Send + Sync {
    fn name(&self) -> &str;

    fn limits(&self) -> Limits;

    /// The port as it is now: addresses and the MTU change while a process runs. Fails while the
    /// port is down.
    fn port(&self) -> io::Result<Port>;

    /// The entry `index` of the port's P_Key table, or `None` past its end.
    fn pkey(&self, _index: u16) -> Option<u16> {
        None
    }

    /// Whether the device has reported a change to [`port`](Self::port) since the last call. This
    /// one does not block.
    fn has_port_changed(&self) -> bool {
        false
    }

    /// Whether the device has failed or left the system, so that nothing made on it will work
    /// again. This does not block either.
    fn loss(&self) -> Option<Loss> {
        None
    }

    /// Registers the addresses `chunk` of `region`, with the remote access that the region has.
    fn register(
        &self,
        region: &Region,
        chunk: Range<u64>,
        dma_buf: Option<DmaBufAt<'_>>,
    ) -> io::Result<Box<dyn MemoryRegion>>;

    fn create_completion_queue(&self, depth: usize) -> io::Result<Arc<dyn CompletionQueue>>;
}

/// The end of an open device.
#[derive(Clone)]
pub(crate) struct Loss {
    pub reason: &'static str,
    /// Opens the device afresh, which fails until it is back. It holds nothing of the old one.
    pub reopen: Arc<dyn Fn() -> io::Result<Arc<dyn Device>> + Send + Sync>,
}

/// A dma-buf, which may be closed after the call, and the offset of a chunk in it.
pub(crate) type DmaBufAt<'a> = (BorrowedFd<'a>, u64);

/// Keeps its bytes alive. Once it is dropped, the NIC refuses its keys.
pub(crate) trait MemoryRegion: fmt::Debug + Send + Sync {
    fn keys(&self) -> Keys;
}

pub(crate) trait CompletionQueue: fmt::Debug + Send + Sync {
    /// Makes a reliable connection that reports here and holds `depth` work requests. May block.
    fn create_queue_pair(self: Arc<Self>, depth: usize) -> io::Result<Box<dyn QueuePair>>;

    /// Appends all the completions that are ready.
    fn poll(&self, completions: &mut Vec<Completion>);

    /// Makes the next completion end a `wait`. One that is already queued does not, so poll once
    /// more in between.
    fn arm(&self);

    /// Sleeps until a completion, a `wake` or the timeout. May return early.
    fn wait(&self, timeout: Option<Duration>);

    /// Ends the current `wait`, or else the next one.
    fn wake(&self);
}

/// Once it is dropped, which may block, the NIC touches no memory on its behalf: neither for the
/// requests posted here nor for the peer's.
pub(crate) trait QueuePair: fmt::Debug + Send + Sync {
    fn number(&self) -> u32;

    /// The most local ranges in one work request.
    fn max_gather(&self) -> usize {
        MAX_GATHER
    }

    /// Makes the queue pair ready to send. On RoCE this waits for the peer's address to resolve.
    fn connect(&mut self, route: &Route) -> io::Result<()>;

    /// Posts `chain` with one doorbell, under the ids from `first_id` up. Only the last request
    /// reports its success; each reports its failure, under the id of its last range. After an
    /// error, part of the chain may have been posted.
    ///
    /// # Safety
    ///
    /// Each local range must be left to the NIC until its request or a later one has completed,
    /// or the queue pair has been dropped.
    #[allow(unsafe_code)]
    unsafe fn post(&mut self, first_id: u64, chain: &[WorkRequest]) -> io::Result<()>;

    /// Breaks the queue pair, so that every request posted completes at once, as a rule flushed.
    fn flush(&mut self) -> io::Result<()>;

    /// Posts a write of no bytes, which needs no key and succeeds if the peer's NIC answers.
    #[allow(unsafe_code)]
    fn probe(&mut self, id: u64) -> io::Result<()> {
        // SAFETY: the request names no memory.
        unsafe { self.post(id, &[WorkRequest::PROBE]) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_region_bytes: u64,
    pub max_completions: usize,
    /// Over all the processes that use the device.
    pub max_queue_pairs: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub lid: u16,
    pub mtu: u32,
    pub gids: Vec<GidEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// What the two ends of a connection have agreed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub gid_index: u8,
    pub pkey_index: u16,
    pub mtu: u32,
    pub psn: u32,
    pub peer_gid: Gid,
    pub peer_lid: u16,
    pub peer_queue_pair: u32,
    pub peer_psn: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkRequest {
    pub operation: Operation,
    /// This is a further local range of the request before it, whose remote range it continues.
    pub continues: bool,
    pub len: u32,
    pub local_addr: u64,
    pub local_key: u32,
    pub remote_addr: u64,
    pub remote_key: u32,
}

impl WorkRequest {
    const PROBE: Self = Self {
        operation: Operation::Write,
        continues: false,
        len: 0,
        local_addr: 0,
        local_key: 0,
        remote_addr: 0,
        remote_key: 0,
    };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub id: u64,
    pub result: Result<(), CompletionError>,
}

/// Why a work request failed. Any error breaks the queue pair for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompletionError {
    /// The peer refused the key, the range or the access: the request is at fault, not the path.
    Refused,
    /// The peer's NIC did not answer.
    NoAnswer,
    /// The queue pair was already broken.
    Flushed,
    /// Any other status, in the device's words.
    Other(&'static str),
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "remote access error",
            Self::NoAnswer => "the peer's NIC does not answer (retry counter exceeded)",
            Self::Flushed => "the queue pair is in the error state",
            Self::Other(status) => status,
        })
    }
}
