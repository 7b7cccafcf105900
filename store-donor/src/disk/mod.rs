//! The disk behind the lent memory.
//!
//! The master says where in the data file each copy lies, as it does for memory. No order waits for
//! the disk for long: bytes that are spilled go into a buffer, and threads of their own do the I/O.

mod folder;
#[cfg(fuzzing)]
pub mod fuzzing;
mod journal;
mod reader;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, mpsc as sync_mpsc};
use std::time::Duration;
use std::{io, mem};

use crc_fast::{CrcAlgorithm, Digest};
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use store_protocol::limits::{DISK_BLOCK_BYTES, MAX_LENT_BYTES};
use store_protocol::{Commit, Id, Load};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::folder::Folder;
use self::journal::Journal;
use self::reader::Readers;
use self::writer::{Job, Writer};
use crate::DiskConfig;
use crate::ledger::{Legacy, Spilling};
use crate::memory::{LentMemory, Scattered};

/// The bytes that wait to be written. A larger object waits alone.
const BUFFER_BYTES: u32 = 256 << 20;

/// Spills are gathered to about this size, since the disk prefers few large writes.
const BATCH_BYTES: usize = 4 << 20;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Disk {
    capacity: u64,
    shelf: Arc<Shelf>,
    readers: Readers,
    buffer: Arc<Semaphore>,
    jobs: sync_mpsc::Sender<Job>,
    unwritten: mpsc::UnboundedReceiver<Vec<Commit>>,
}

/// What the threads share.
struct Shelf {
    data: File,
    copies: Mutex<HashMap<Id, Stored>>,
}

#[derive(Clone)]
enum Stored {
    /// At this offset of a batch that is yet to be written.
    Buffered(Arc<Batch>, usize),
    Written {
        checksum: u64,
    },
}

/// The bytes of some spills, each padded to whole blocks.
struct Batch {
    bytes: MmapMut,
    _room: OwnedSemaphorePermit,
}

impl Disk {
    pub(crate) async fn open(config: &DiskConfig) -> io::Result<(Self, Legacy)> {
        if !(DISK_BLOCK_BYTES..=MAX_LENT_BYTES).contains(&config.capacity) {
            let advice = "a donor lends 4 KiB to 512 TiB of disk";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, advice));
        }
        let config = config.clone();
        tokio::task::spawn_blocking(move || Self::open_blocking(&config)).await?
    }

    fn open_blocking(config: &DiskConfig) -> io::Result<(Self, Legacy)> {
        let (folder, was_closed) = Folder::claim(&config.folder)?;
        let data = folder.open_data(config.capacity)?;
        let (journal, mut records) = Journal::open(&folder)?;
        records.retain(|it| {
            it.copy
                .extents
                .iter()
                .all(|it| it.addr.saturating_add(it.len) <= config.capacity)
        });
        tracing::info!(folder = ?folder.path(), copies = records.len(), was_closed, "opened the disk");

        let stored = records.iter().map(|it| {
            (
                it.copy.placement,
                Stored::Written {
                    checksum: it.checksum,
                },
            )
        });
        let shelf = Arc::new(Shelf {
            data,
            copies: Mutex::new(stored.collect()),
        });
        let legacy = Legacy {
            donor: folder.donor(),
            life: folder.life(),
            copies: records.into_iter().map(|it| it.copy).collect(),
            is_doubtful: !was_closed,
        };
        let (report, unwritten) = mpsc::unbounded_channel();
        let disk = Self {
            capacity: config.capacity,
            jobs: Writer::start(shelf.clone(), folder, journal, report)?,
            readers: Readers::start(&shelf)?,
            shelf,
            buffer: Arc::new(Semaphore::new(BUFFER_BYTES as usize)),
            unwritten,
        };
        Ok((disk, legacy))
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Takes the bytes of `spills` out of `memory`, and returns the copies for which the buffer had
    /// no room by the `deadline`.
    pub(crate) async fn spill(
        &self,
        spills: Vec<Spilling>,
        memory: &mut LentMemory,
        deadline: Instant,
    ) -> Vec<Commit> {
        let (mut spills, mut dropped) = (spills.into_iter().peekable(), Vec::new());
        while spills.peek().is_some() {
            let (mut group, mut len) = (Vec::new(), 0);
            while let Some(spill) = spills.next_if(|_| len < BATCH_BYTES) {
                len += padded_len(&spill.copy);
                group.push(spill);
            }
            match self.new_batch(len, deadline).await {
                Ok(batch) => dropped.extend(self.enqueue(batch, group, memory)),
                Err(error) => {
                    tracing::warn!(%error, copies = group.len(), "dropped objects on their way to disk");
                    dropped.extend(group.into_iter().map(|it| it.copy));
                }
            }
            tokio::task::yield_now().await;
        }
        dropped
    }

    /// Copies that the disk has failed to take. Dropping this future loses none.
    pub(crate) async fn next_unwritten(&mut self) -> Option<Vec<Commit>> {
        self.unwritten.recv().await
    }

    /// Reads a copy into `target`, and gives that back with whether it now holds the right bytes.
    pub(crate) fn load(
        &self,
        load: Load,
        target: Scattered,
        cancel: CancellationToken,
    ) -> impl Future<Output = (Scattered, bool)> + use<> {
        self.readers.load(load, target, cancel)
    }

    pub(crate) fn forget(&self, placements: &[Id]) {
        let mut copies = self.shelf.copies.lock();
        placements.iter().for_each(|it| _ = copies.remove(it));
    }

    pub(crate) fn wipe(&self) {
        let copies = mem::take(&mut *self.shelf.copies.lock()).len();
        if copies > 0 {
            tracing::warn!(
                copies,
                "wiped the disk, since the master cannot tell which of its objects were removed"
            );
        }
    }

    /// Writes what is buffered. Unless the manifest `is_doubtful`, it then leaves word that the
    /// journal lists no copy that was forgotten.
    pub(crate) async fn close(self, is_doubtful: bool) {
        let (done, closed) = oneshot::channel();
        let _ = self.jobs.send(Job::Close { is_doubtful, done });
        let closed = async {
            timeout(CLOSE_TIMEOUT, closed)
                .await?
                .map_err(io::Error::other)?
        };
        if let Err(error) = closed.await {
            tracing::warn!(%error, "cannot close the disk; the next start counts as one after a crash");
        }
    }

    async fn new_batch(&self, len: usize, deadline: Instant) -> io::Result<Batch> {
        let share = u32::try_from(len).unwrap_or(u32::MAX).min(BUFFER_BYTES);
        let room = timeout_at(deadline, self.buffer.clone().acquire_many_owned(share)).await;
        let room =
            room.map_err(|_| io::Error::other("the disk is too slow for the rate of puts"))?;
        Ok(Batch {
            bytes: aligned(len)?,
            _room: room.expect("the semaphore is never closed"),
        })
    }

    /// Fills `batch` and hands it to the writer. Returns the copies whose source cannot be had.
    fn enqueue(
        &self,
        mut batch: Batch,
        spills: Vec<Spilling>,
        memory: &mut LentMemory,
    ) -> Vec<Commit> {
        let (mut parts, mut unsound, mut offset) = (Vec::new(), Vec::new(), 0);
        for Spilling { copy, from } in spills {
            let Some(source) = memory.take_object(&from, copy.len) else {
                unsound.push(copy);
                continue;
            };
            source.copy_out(&mut batch.bytes[offset..]);
            memory.give_back_all(source.0);
            let len = padded_len(&copy);
            parts.push((copy, offset));
            offset += len;
        }
        let batch = Arc::new(batch);
        let buffered = |(copy, offset): &(Commit, usize)| {
            (copy.placement, Stored::Buffered(batch.clone(), *offset))
        };
        self.shelf.copies.lock().extend(parts.iter().map(buffered));
        // The writer ends only when it is closed.
        let _ = self.jobs.send(Job::Write { batch, parts });
        unsound
    }
}

fn padded_len(copy: &Commit) -> usize {
    copy.len.next_multiple_of(DISK_BLOCK_BYTES) as usize
}

/// Zeroed memory that suits direct I/O.
fn aligned(len: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(len)?;
    // Only a hint, which spares most page faults.
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

fn digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Nvme)
}

fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = digest();
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize()
}
