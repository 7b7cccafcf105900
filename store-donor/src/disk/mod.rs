//! The disk behind the lent memory.
//!
//! The master says where in the data file each copy lies, as it does for memory. No order waits for
//! the disk for long: bytes that are spilled go into a buffer, and threads of their own do the I/O.

mod folder;
#[cfg(fuzzing)]
pub mod fuzzing;
mod journal;
mod listing;
mod lock;
mod medium;
mod parent;
mod ranges;
mod reader;
mod record;
mod recorder;
mod space;
mod state;
mod succession;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc as sync_mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use crc_fast::{CrcAlgorithm, Digest};
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use store_protocol::limits::{DISK_BLOCK_BYTES, MAX_LENT_BYTES};
use store_protocol::{Commit, DiskOffer, Extent, Id, Load, Pinning};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::folder::Folder;
pub(crate) use self::folder::is_claimed;
use self::journal::Journal;
use self::listing::Listing;
use self::medium::Medium;
pub(crate) use self::parent::Parent;
use self::ranges::Ranges;
use self::reader::Readers;
use self::recorder::{Entry, Recorder};
use self::space::{Pool, Space};
pub(crate) use self::succession::Preview;
use self::writer::{Job, Writer};
use crate::DiskConfig;
use crate::ledger::{Legacy, Spilling};
use crate::memory::{LentMemory, Scattered};

/// The bytes that wait to be written. A larger object waits alone.
const BUFFER_BYTES: u32 = 256 << 20;

/// Spills are gathered to about this size, since the disk prefers few large writes.
const BATCH_BYTES: usize = 4 << 20;

/// How long a write or a forget stays unsynced if nobody asks.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Enough to write a full buffer at 15 MB/s.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

/// A [`DiskConfig`] without its folder.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bounds {
    pub(crate) capacity: u64,
    pub(crate) max_objects: Option<NonZeroU64>,
    pub(crate) is_granted: bool,
    pub(crate) pool_bytes: Option<u64>,
}

impl Bounds {
    fn of(capacity: u64) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }
}

pub(crate) struct Disk {
    bounds: Bounds,
    folder: Arc<Folder>,
    shelf: Arc<Shelf>,
    readers: Readers,
    buffer: Arc<Semaphore>,
    jobs: sync_mpsc::Sender<Job>,
    entries: sync_mpsc::Sender<Entry>,
    unwritten: mpsc::UnboundedReceiver<Vec<Commit>>,
}

/// What the threads share.
struct Shelf {
    data: Arc<dyn Medium>,
    offered_bytes: AtomicU64,
    reserved_bytes: AtomicU64,
    /// What a stop may have to write at once.
    memory_bytes: AtomicU64,
    copies: Mutex<HashMap<Id, Stored>>,
}

#[derive(Clone)]
enum Stored {
    /// At this offset of a batch that is yet to be written.
    Buffered(Arc<Batch>, usize),
    Written {
        checksum: u64,
        extents: Box<[Extent]>,
    },
}

impl Stored {
    fn is_in(&self, batch: &Arc<Batch>) -> bool {
        matches!(self, Self::Buffered(own, _) if Arc::ptr_eq(own, batch))
    }
}

/// The bytes of some spills, each padded to whole blocks.
struct Batch {
    bytes: MmapMut,
    _room: OwnedSemaphorePermit,
}

impl Disk {
    /// Opens a subfolder of the configured folder, for the store whose master is at `store`.
    pub(crate) async fn open(config: &DiskConfig, store: &str) -> io::Result<(Self, Legacy)> {
        let bounds = Bounds {
            capacity: config.capacity,
            max_objects: config.max_objects,
            is_granted: config.is_granted,
            pool_bytes: config.pool_bytes,
        };
        let parent = Parent::new(&config.folder, store);
        let claim = move || parent.claim(bounds.capacity);
        Self::open_with(bounds, Listing::default(), claim).await
    }

    /// Opens a subfolder that has no donor, at the size that it has. `None` if it is in use.
    pub(crate) async fn adopt(subfolder: &Path) -> io::Result<Option<(Self, Legacy)>> {
        let path = subfolder.to_owned();
        let adopt = move || {
            let folder = Folder::adopt(&path)?;
            let capacity = folder::data_bytes(&path).clamp(DISK_BLOCK_BYTES, MAX_LENT_BYTES);
            let open =
                |folder| Self::open_blocking(folder, Bounds::of(capacity), Listing::default());
            folder.map(open).transpose()
        };
        tokio::task::spawn_blocking(adopt).await?
    }

    /// Opens one [subfolder](Self::subfolder), and waits up to `patience` for its donor to close it.
    async fn open_subfolder(
        subfolder: &Path,
        bounds: Bounds,
        patience: Duration,
        listing: Listing,
    ) -> io::Result<(Self, Legacy)> {
        let path = subfolder.to_owned();
        Self::open_with(bounds, listing, move || {
            Folder::claim_within(&path, patience)
        })
        .await
    }

    async fn open_with(
        bounds: Bounds,
        listing: Listing,
        claim: impl FnOnce() -> io::Result<Folder> + Send + 'static,
    ) -> io::Result<(Self, Legacy)> {
        if !(DISK_BLOCK_BYTES..=MAX_LENT_BYTES).contains(&bounds.capacity) {
            let advice = "a donor lends 4 KiB to 512 TiB of disk";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, advice));
        }
        tokio::task::spawn_blocking(move || Self::open_blocking(claim()?, bounds, listing)).await?
    }

    fn open_blocking(
        folder: Folder,
        bounds: Bounds,
        listing: Listing,
    ) -> io::Result<(Self, Legacy)> {
        let (journal, data) = folder.open_files()?;
        let data = Arc::new(data);
        let pool = bounds
            .pool_bytes
            .and_then(|it| Pool::around(folder.path(), it));
        let space = Space::reserve(&journal, &data, bounds.capacity, pool)?;
        let (disk, legacy) = Self::start(folder, Arc::new(journal), data, space, listing)?;
        Ok((Self { bounds, ..disk }, legacy))
    }

    fn start(
        folder: Folder,
        journal: Arc<dyn Medium>,
        data: Arc<dyn Medium>,
        space: Space,
        mut listing: Listing,
    ) -> io::Result<(Self, Legacy)> {
        // What lies past a smaller offer is for the master to evict, if it may.
        let bytes = space.reserved();
        let (state, folder) = (folder.state(), Arc::new(folder));
        let copies = listing.update(&*journal, state.donor, bytes)?;
        let journal = Journal::open(journal, state.donor, &mut listing)?;
        tracing::info!(folder = ?folder.path(), bytes, copies = listing.copies.len(), "opened the disk");

        let shelf = Arc::new(Shelf {
            data,
            offered_bytes: space.offered().into(),
            reserved_bytes: bytes.into(),
            memory_bytes: 0.into(),
            copies: Mutex::new(listing.copies),
        });
        let legacy = Legacy {
            donor: state.donor,
            start_count: state.start_count,
            copies: copies.into_iter().map(without_soft_pin).collect(),
            is_migrated: state.is_migrated,
        };
        let (report, unwritten) = mpsc::unbounded_channel();
        let (entries, recorder) = Recorder::start(folder.clone(), journal)?;
        let writer = Writer {
            shelf: shelf.clone(),
            folder: folder.clone(),
            entries: entries.clone(),
            recorder,
            unwritten: report,
            stale: Ranges::default(),
            // A crash may have left forgotten bytes anywhere.
            erasing: listing.used.gaps_below(shelf.data.len()?),
            used: listing.used,
            space,
            is_dirty: true,
            syncing: None,
        };
        let disk = Self {
            bounds: Bounds::of(bytes),
            folder,
            jobs: writer.start()?,
            entries,
            readers: Readers::start(&shelf)?,
            shelf,
            buffer: Arc::new(Semaphore::new(BUFFER_BYTES as usize)),
            unwritten,
        };
        Ok((disk, legacy))
    }

    pub(crate) fn subfolder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// The space in which copies may lie. It exceeds the [offer](Self::offer) while the disk shrinks.
    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.shelf.reserved_bytes.load(Ordering::Relaxed)
    }

    /// Has a disk that grows with its use stay ahead by this much more.
    pub(crate) fn keep_room_for(&self, memory_bytes: u64) {
        (self.shelf.memory_bytes).store(memory_bytes, Ordering::Relaxed);
    }

    /// What the master may use of it at the moment.
    pub(crate) fn offer(&self) -> DiskOffer {
        DiskOffer {
            bytes: self.shelf.offered_bytes.load(Ordering::Relaxed),
            objects: self.bounds.max_objects.map(NonZeroU64::get),
        }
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

    /// Resolves once the spills so far have left the buffer. Dropping the future changes nothing.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + Send + use<> {
        let (done, flushed) = oneshot::channel();
        let _ = self.jobs.send(Job::Flush(done));
        async { _ = flushed.await }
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

    /// Forgets copies, without waiting. Call it before a spill that takes their space.
    pub(crate) fn forget(&self, placements: &[Id]) {
        let mut copies = self.shelf.copies.lock();
        let forgotten = placements.iter().filter_map(|it| copies.remove_entry(it));
        self.record_forgets(forgotten);
    }

    /// Forgets every copy, without waiting.
    pub(crate) fn wipe(&self) {
        let copies = mem::take(&mut *self.shelf.copies.lock());
        if !copies.is_empty() {
            tracing::warn!(
                copies = copies.len(),
                "wiped the disk, since the master cannot tell which of its objects were removed"
            );
        }
        self.record_forgets(copies.into_iter());
    }

    /// Notes that a master has accepted the contents, which are then no longer
    /// [migrated](Legacy::is_migrated). It does not wait, and is durable like a forget.
    pub(crate) fn mark_joined(&self) {
        let _ = self.entries.send(Entry::Joined);
    }

    /// Resolves once all that was forgotten before this call is sure not to come back. Once it has
    /// failed it always will. Dropping the future changes nothing.
    pub(crate) fn sync(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        let (done, synced) = oneshot::channel();
        let _ = self.entries.send(Entry::Sync(done));
        async { synced.await.map_err(io::Error::other)? }
    }

    /// Gives up on a disk that fails or hangs, without waiting. As far as it still takes orders, its
    /// subfolder starts empty next time, under a new id.
    pub(crate) fn abandon(self) {
        let Self { folder, shelf, .. } = self;
        let discard = move || {
            // The writer then passes over what is buffered.
            drop(mem::take(&mut *shelf.copies.lock()));
            if let Err(error) = folder.discard() {
                tracing::warn!(folder = ?folder.path(), %error, "cannot empty the disk that was given up");
            }
        };
        if let Err(error) = thread::Builder::new().spawn(discard) {
            tracing::warn!(%error, "cannot empty the disk that was given up");
        }
    }

    /// Closes an [adopted](Self::adopt) disk and deletes its subfolder.
    pub(crate) async fn delete(self) -> io::Result<()> {
        let folder = self.folder.clone();
        self.close_erasing_for(Duration::ZERO).await?;
        tokio::task::spawn_blocking(move || folder.delete()).await?
    }

    /// Writes what is buffered, erases what was forgotten, syncs, and frees the subfolder.
    pub(crate) async fn close(self) {
        if let Err(error) = self.close_erasing_for(Duration::MAX).await {
            tracing::warn!(%error, "cannot close the disk, so its latest objects may be lost");
        }
    }

    async fn close_erasing_for(self, time: Duration) -> io::Result<()> {
        let (done, closed) = oneshot::channel();
        let jobs = self.jobs.clone();
        drop(self);
        let _ = jobs.send(Job::Close(time, done));
        timeout(CLOSE_TIMEOUT, closed)
            .await?
            .map_err(io::Error::other)?
    }

    /// A copy that is still buffered needs no record: the writer will not list it.
    fn record_forgets(&self, forgotten: impl Iterator<Item = (Id, Stored)>) {
        let (mut placements, mut space) = (Vec::new(), Vec::new());
        for (placement, stored) in forgotten {
            if let Stored::Written { extents, .. } = stored {
                placements.push(placement);
                space.extend(extents);
            }
        }
        if !placements.is_empty() {
            // If a thread is gone, every sync fails.
            let _ = self.entries.send(Entry::Forgotten(placements));
            let _ = self.jobs.send(Job::Release(space));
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

/// How long the donor was down is not known. A master that knows a soft pin keeps it.
fn without_soft_pin(mut copy: Commit) -> Commit {
    if let Some(pin_and_group) = copy.pin_and_group.as_mut()
        && pin_and_group.pinning() == Pinning::Soft
    {
        pin_and_group.set_pinning(Pinning::Unpinned);
    }
    copy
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
