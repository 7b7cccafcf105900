//! What the threads of a disk share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use memmap2::MmapMut;
use parking_lot::Mutex;
use store_protocol::limits::DISK_BLOCK_BYTES;
use store_protocol::{Commit, Extent, Id};
use tokio::sync::OwnedSemaphorePermit;

use super::file::DiskFile;
use super::record::Record;
use crate::packed::{Pack, PackedMap, Packer, Unpacker};

/// How long a write or a forget stays unsynced if nobody asks.
pub(super) const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub(super) data: Arc<dyn DiskFile>,
    pub(super) offered_bytes: AtomicU64,
    pub(super) reserved_bytes: AtomicU64,
    /// What a stop may have to write at once.
    pub(super) memory_bytes: AtomicU64,
    pub(super) copies: Mutex<Copies>,
}

/// Where the copies on a disk are.
#[derive(Default)]
pub(super) struct Copies {
    pub(super) buffered: BTreeMap<Id, BufferedCopy>,
    pub(super) written: PackedMap<WrittenCopy>,
}

/// A copy in a batch that is yet to be written.
#[derive(Clone)]
pub(super) struct BufferedCopy {
    pub(super) batch: Arc<SpillBatch>,
    pub(super) offset: usize,
}

pub(super) struct WrittenCopy {
    pub(super) checksum: u64,
    pub(super) extents: Vec<Extent>,
}

impl Copies {
    pub(super) fn is_in(&self, placement: Id, batch: &Arc<SpillBatch>) -> bool {
        (self.buffered.get(&placement)).is_some_and(|it| Arc::ptr_eq(&it.batch, batch))
    }
}

impl From<&Record> for WrittenCopy {
    fn from(record: &Record) -> Self {
        Self {
            checksum: record.checksum,
            extents: record.copy.extents.clone(),
        }
    }
}

impl Pack for WrittenCopy {
    fn pack(&self, _: Id, packer: &mut Packer<'_>) {
        packer.number(self.checksum).extents(&self.extents);
    }

    fn unpack(_: Id, unpacker: &mut Unpacker<'_>) -> Self {
        Self {
            checksum: unpacker.number(),
            extents: unpacker.extents(),
        }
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
