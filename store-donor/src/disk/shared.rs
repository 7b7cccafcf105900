//! What the threads of a disk share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use memmap2::MmapMut;
use parking_lot::Mutex;
use store_protocol::limits::DISK_BLOCK_BYTES;
use store_protocol::{Commit, Extent, Id};
use tokio::sync::OwnedSemaphorePermit;

use super::file::DiskFile;

/// How long a write or a forget stays unsynced if nobody asks.
pub(super) const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub(super) data: Arc<dyn DiskFile>,
    pub(super) offered_bytes: AtomicU64,
    pub(super) reserved_bytes: AtomicU64,
    /// What a stop may have to write at once.
    pub(super) memory_bytes: AtomicU64,
    pub(super) copies: Mutex<HashMap<Id, CopyState>>,
}

#[derive(Clone)]
pub(super) enum CopyState {
    /// At this offset of a batch that is yet to be written.
    Buffered(Arc<SpillBatch>, usize),
    Written {
        checksum: u64,
        extents: Box<[Extent]>,
    },
}

impl CopyState {
    pub(super) fn is_in(&self, batch: &Arc<SpillBatch>) -> bool {
        matches!(self, Self::Buffered(own, _) if Arc::ptr_eq(own, batch))
    }
}

/// The bytes of some spills, each padded to whole blocks.
pub(super) struct SpillBatch {
    pub(super) bytes: MmapMut,
    pub(super) _room: OwnedSemaphorePermit,
}

pub(super) fn padded_len(copy: &Commit) -> usize {
    copy.len.next_multiple_of(DISK_BLOCK_BYTES) as usize
}
