//! The disk behind the lent memory.
//!
//! The master says where in the data file each copy lies, as it does for memory. No order waits for
//! the disk for long: bytes that are spilled go into a buffer, and threads of their own do the I/O.

mod checksum;
mod file;
mod folder;
#[cfg(test)]
mod footprint;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod index;
mod journal;
mod journal_writer;
mod lock;
mod parent;
mod ranges;
mod reader;
mod record;
mod shared;
mod space;
mod state;
mod succession;
#[cfg(test)]
mod tests;
mod writer;

use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc as sync_mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::Mutex;
use store_protocol::limits::{DISK_BLOCK_BYTES, MAX_LENT_BYTES};
use store_protocol::{Commit, DiskOffer, Id, Load, Pinning};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::file::{DiskFile, aligned};
use self::folder::Folder;
pub(crate) use self::folder::is_claimed;
use self::index::JournalIndex;
use self::journal::Journal;
use self::journal_writer::{JournalJob, JournalWriter};
pub(crate) use self::parent::ParentFolder;
use self::ranges::RangeSet;
use self::reader::Readers;
use self::shared::{BufferedCopy, Copies, Shared, SpillBatch, WrittenCopy, padded_len};
use self::space::{PoolLimit, Space};
pub(crate) use self::succession::JournalPreview;
use self::writer::{Writer, WriterJob};
use crate::DiskConfig;
use crate::core::manifest::Manifest;
use crate::core::{DiskContents, PendingSpill};
use crate::memory::{LentMemory, ObjectBuffers};

/// The bytes that wait to be written. A larger object waits alone.
const BUFFER_BYTES: u32 = 256 << 20;

/// Spills are gathered to about this size, since the disk prefers few large writes.
const BATCH_BYTES: usize = 4 << 20;

/// Enough to write a full buffer at 15 MB/s.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Disk {
    config: DiskConfig,
    folder: Arc<Folder>,
    shared: Arc<Shared>,
    readers: Readers,
    buffer: Arc<Semaphore>,
    jobs: sync_mpsc::Sender<WriterJob>,
    journal_jobs: sync_mpsc::Sender<JournalJob>,
    unwritten: mpsc::UnboundedReceiver<Vec<Commit>>,
}

impl Disk {
    /// Opens a subfolder of the configured folder, for the store whose master is at `store`.
    pub(crate) async fn open(config: &DiskConfig, store: &str) -> io::Result<(Self, DiskContents)> {
        let (parent, config) = (ParentFolder::new(&config.folder, store), config.clone());
        check_capacity(config.capacity)?;
        let open = move || {
            Self::open_folder(
                parent.claim(config.capacity)?,
                config,
                JournalIndex::default(),
            )
        };
        spawn_blocking(open).await?
    }

    /// Opens a subfolder that has no donor, at the size that it has. `None` if it is in use.
    pub(crate) async fn adopt(subfolder: &Path) -> io::Result<Option<(Self, DiskContents)>> {
        let path = subfolder.to_owned();
        let adopt = move || {
            let folder = Folder::adopt(&path)?;
            let capacity = folder::data_bytes(&path).clamp(DISK_BLOCK_BYTES, MAX_LENT_BYTES);
            let config = DiskConfig::new(path, capacity);
            let open = |folder| Self::open_folder(folder, config, JournalIndex::default());
            folder.map(open).transpose()
        };
        spawn_blocking(adopt).await?
    }

    /// Opens the [subfolder](Self::subfolder) that `config` names, and waits up to `timeout` for its
    /// donor to close it.
    async fn open_subfolder(
        config: DiskConfig,
        timeout: Duration,
        index: JournalIndex,
    ) -> io::Result<(Self, DiskContents)> {
        check_capacity(config.capacity)?;
        let open = move || {
            let folder = Folder::claim_within(&config.folder, timeout)?;
            Self::open_folder(folder, config, index)
        };
        spawn_blocking(open).await?
    }

    fn open_folder(
        folder: Folder,
        config: DiskConfig,
        index: JournalIndex,
    ) -> io::Result<(Self, DiskContents)> {
        let (journal, data) = folder.open_files()?;
        let data = Arc::new(data);
        let pool = (config.pool_bytes).and_then(|it| PoolLimit::around(folder.path(), it));
        let space = Space::reserve(&journal, &data, config.capacity, pool)?;
        Self::start(config, folder, Arc::new(journal), data, space, index)
    }

    fn start(
        config: DiskConfig,
        folder: Folder,
        journal: Arc<dyn DiskFile>,
        data: Arc<dyn DiskFile>,
        space: Space,
        mut index: JournalIndex,
    ) -> io::Result<(Self, DiskContents)> {
        // What lies past a smaller offer is for the master to evict, if it may.
        let bytes = space.reserved();
        let (state, folder) = (folder.state(), Arc::new(folder));
        let mut manifest = Manifest::default();
        let list = |copy| manifest.commit(without_soft_pin(copy), Duration::ZERO);
        index.update(&*journal, state.donor, bytes, list)?;
        let journal = Journal::open(journal, state.donor, &mut index)?;
        tracing::info!(folder = ?folder.path(), bytes, copies = index.copies.len(), "opened the disk");

        let shared = Arc::new(Shared {
            data,
            offered_bytes: space.offered().into(),
            reserved_bytes: bytes.into(),
            memory_bytes: 0.into(),
            copies: Mutex::new(Copies {
                written: index.copies,
                ..Copies::default()
            }),
        });
        let contents = DiskContents {
            donor: state.donor,
            start_count: state.start_count,
            manifest,
            is_migrated: state.is_migrated,
        };
        let (report, unwritten) = mpsc::unbounded_channel();
        let (journal_jobs, journal_writer) = JournalWriter::start(folder.clone(), journal)?;
        let writer = Writer {
            shared: shared.clone(),
            folder: folder.clone(),
            journal_jobs: journal_jobs.clone(),
            journal_writer,
            unwritten: report,
            stale: RangeSet::default(),
            // A crash may have left forgotten bytes anywhere.
            erasing: index.used.gaps_below(shared.data.len()?),
            used: index.used,
            space,
            is_dirty: true,
            syncing: None,
        };
        let disk = Self {
            config,
            folder,
            jobs: writer.start()?,
            journal_jobs,
            readers: Readers::start(&shared)?,
            shared,
            buffer: Arc::new(Semaphore::new(BUFFER_BYTES as usize)),
            unwritten,
        };
        Ok((disk, contents))
    }

    pub(crate) fn subfolder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn config(&self) -> &DiskConfig {
        &self.config
    }

    /// The space in which copies may lie. It exceeds the [offer](Self::offer) while the disk shrinks.
    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.shared.reserved_bytes.load(Ordering::Relaxed)
    }

    /// Has a disk that grows with its use stay ahead by this much more.
    pub(crate) fn keep_room_for(&self, memory_bytes: u64) {
        (self.shared.memory_bytes).store(memory_bytes, Ordering::Relaxed);
    }

    /// What the master may use of it at the moment.
    pub(crate) fn offer(&self) -> DiskOffer {
        DiskOffer {
            bytes: self.shared.offered_bytes.load(Ordering::Relaxed),
            objects: self.config.max_objects.map(NonZeroU64::get),
        }
    }

    /// Takes the bytes of `spills` out of `memory`, and returns the copies for which the buffer had
    /// no room by the `deadline`.
    pub(crate) async fn spill(
        &self,
        spills: Vec<PendingSpill>,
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
        let _ = self.jobs.send(WriterJob::Flush(done));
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
        target: ObjectBuffers,
        cancel: CancellationToken,
    ) -> impl Future<Output = (ObjectBuffers, bool)> + use<> {
        self.readers.load(load, target, cancel)
    }

    /// Forgets copies, without waiting. Call it before a spill that takes their space.
    pub(crate) fn forget(&self, placements: &[Id]) {
        let mut copies = self.shared.copies.lock();
        self.record_forgets(placements.iter().filter_map(|&placement| {
            // One that is still buffered needs no record: the writer will not list it.
            copies.buffered.remove(&placement);
            Some((placement, copies.written.remove(placement)?))
        }));
    }

    /// Forgets every copy, without waiting.
    pub(crate) fn wipe(&self) {
        let Copies { buffered, written } = mem::take(&mut *self.shared.copies.lock());
        let copies = buffered.len() + written.len();
        if copies > 0 {
            tracing::warn!(
                copies,
                "wiped the disk, since the master cannot tell which of its objects were removed"
            );
        }
        self.record_forgets(written.iter());
    }

    /// Notes that a master has accepted the contents, which are then no longer
    /// [migrated](DiskContents::is_migrated). It does not wait, and is durable like a forget.
    pub(crate) fn mark_joined(&self) {
        let _ = self.journal_jobs.send(JournalJob::Joined);
    }

    /// Resolves once all that was forgotten before this call is sure not to come back. Once it has
    /// failed it always will. Dropping the future changes nothing.
    pub(crate) fn sync(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        let (done, synced) = oneshot::channel();
        let _ = self.journal_jobs.send(JournalJob::Sync(done));
        async { synced.await.map_err(io::Error::other)? }
    }

    /// Gives up on a disk that fails or hangs, without waiting. As far as it still takes orders, its
    /// subfolder starts empty next time, under a new id.
    pub(crate) fn abandon(self) {
        let Self { folder, shared, .. } = self;
        let discard = move || {
            // The writer then passes over what is buffered.
            drop(mem::take(&mut *shared.copies.lock()));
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
        spawn_blocking(move || folder.delete()).await?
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
        let _ = jobs.send(WriterJob::Close(time, done));
        timeout(CLOSE_TIMEOUT, closed)
            .await?
            .map_err(io::Error::other)?
    }

    fn record_forgets(&self, forgotten: impl Iterator<Item = (Id, WrittenCopy)>) {
        let (mut placements, mut space) = (Vec::new(), Vec::new());
        for (placement, copy) in forgotten {
            placements.push(placement);
            space.extend(copy.extents);
        }
        if !placements.is_empty() {
            // If a thread is gone, every sync fails.
            let _ = self.journal_jobs.send(JournalJob::Forgotten(placements));
            let _ = self.jobs.send(WriterJob::Release(space));
        }
    }

    async fn new_batch(&self, len: usize, deadline: Instant) -> io::Result<SpillBatch> {
        let share = u32::try_from(len).unwrap_or(u32::MAX).min(BUFFER_BYTES);
        let room = timeout_at(deadline, self.buffer.clone().acquire_many_owned(share)).await;
        let room =
            room.map_err(|_| io::Error::other("the disk is too slow for the rate of puts"))?;
        Ok(SpillBatch {
            bytes: aligned(len)?,
            _room: room.expect("the semaphore is never closed"),
        })
    }

    /// Fills `batch` and hands it to the writer. Returns the copies whose source cannot be had.
    fn enqueue(
        &self,
        mut batch: SpillBatch,
        spills: Vec<PendingSpill>,
        memory: &mut LentMemory,
    ) -> Vec<Commit> {
        let (mut parts, mut unsound, mut offset) = (Vec::new(), Vec::new(), 0);
        for PendingSpill { copy, from } in spills {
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
        let buffered = |&(ref copy, offset): &(Commit, usize)| {
            let batch = batch.clone();
            (copy.placement, BufferedCopy { batch, offset })
        };
        (self.shared.copies.lock().buffered).extend(parts.iter().map(buffered));
        // The writer ends only when it is closed.
        let _ = self.jobs.send(WriterJob::Write { batch, parts });
        unsound
    }
}

fn check_capacity(bytes: u64) -> io::Result<()> {
    if !(DISK_BLOCK_BYTES..=MAX_LENT_BYTES).contains(&bytes) {
        let advice = "a donor lends 4 KiB to 512 TiB of disk";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, advice));
    }
    Ok(())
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
