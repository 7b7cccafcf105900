//! The thread that writes and erases objects' bytes. There is one, so that a copy lands after the one
//! whose space it took is gone.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use store_protocol::{Commit, Extent};
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::checksum::checksum;
use super::folder::Folder;
use super::journal_writer::JournalJob;
use super::ranges::{RangeSet, range_of};
use super::record::Record;
use super::shared::{SYNC_INTERVAL, Shared, SpillBatch, padded_len};
use super::space::Space;

/// How long a write may have to wait for the erasing that an idle thread has begun.
const ERASE_TURN: Duration = Duration::from_millis(20);

/// How often a disk looks at what its file system has left.
const RESIZE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) enum WriterJob {
    Write {
        batch: Arc<SpillBatch>,
        /// Each copy, and where in the batch its bytes start.
        parts: Vec<(Commit, usize)>,
    },
    /// The space of written copies that were forgotten.
    Release(Vec<Extent>),
    /// Answered in its turn.
    Flush(oneshot::Sender<()>),
    /// With the time to spend on erasing.
    Close(Duration, oneshot::Sender<io::Result<()>>),
}

pub(super) struct Writer {
    pub(super) shared: Arc<Shared>,
    pub(super) folder: Arc<Folder>,
    pub(super) journal_jobs: mpsc::Sender<JournalJob>,
    pub(super) journal_writer: thread::JoinHandle<io::Result<()>>,
    pub(super) unwritten: UnboundedSender<Vec<Commit>>,
    pub(super) space: Space,
    pub(super) used: RangeSet,
    /// Space that may hold a forgotten copy's bytes. On a full disk the next write takes most of it,
    /// so it is erased only with the next sync.
    pub(super) stale: RangeSet,
    /// What was stale at the last sync, and is being erased.
    pub(super) erasing: RangeSet,
    pub(super) is_dirty: bool,
    pub(super) syncing: Option<thread::JoinHandle<()>>,
}

impl Writer {
    pub(super) fn start(self) -> io::Result<mpsc::Sender<WriterJob>> {
        let (jobs, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("kvferry-disk".into());
        thread.spawn(move || self.run(&queue))?;
        Ok(jobs)
    }

    fn run(mut self, queue: &mpsc::Receiver<WriterJob>) {
        let mut sync_at = Instant::now() + SYNC_INTERVAL;
        let mut resize_at = Instant::now() + RESIZE_INTERVAL;
        loop {
            let wait = match self.erasing.is_empty() {
                true => sync_at
                    .min(resize_at)
                    .saturating_duration_since(Instant::now()),
                false => Duration::ZERO,
            };
            match queue.recv_timeout(wait) {
                Ok(WriterJob::Write { batch, parts }) => self.store(&batch, parts),
                Ok(WriterJob::Release(extents)) => self.release(&extents),
                Ok(WriterJob::Flush(done)) => _ = done.send(()),
                // The folder is free for the next donor by the time that the answer arrives.
                Ok(WriterJob::Close(time, done)) => return drop(done.send(self.close(time))),
                Err(mpsc::RecvTimeoutError::Timeout) => self.erase_for(ERASE_TURN),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            if resize_at <= Instant::now() {
                self.resize();
                resize_at = Instant::now() + RESIZE_INTERVAL;
            }
            if sync_at <= Instant::now() {
                self.schedule_erasing();
                self.erase_for(SYNC_INTERVAL / 4);
                self.start_sync();
                sync_at = Instant::now() + SYNC_INTERVAL;
            }
        }
    }

    fn store(&mut self, batch: &Arc<SpillBatch>, mut parts: Vec<(Commit, usize)>) {
        let copies = self.shared.copies.lock();
        parts.retain(|(copy, _)| copies.is_in(copy.placement, batch));
        drop(copies);
        let written = self.write(batch, &parts);
        let record = |(copy, offset): (Commit, usize)| Record {
            checksum: checksum(&[&batch.bytes[offset..][..copy.len as usize]]),
            copy,
        };
        let records: Vec<_> = parts.into_iter().map(record).collect();

        let (mut listed, mut lost, shared) = (Vec::new(), Vec::new(), self.shared.clone());
        let mut copies = shared.copies.lock();
        for record in records {
            let placement = record.copy.placement;
            if !copies.is_in(placement, batch) {
                self.release(&record.copy.extents);
                continue;
            }
            copies.buffered.remove(&placement);
            if written.is_ok() {
                copies.written.insert(placement, &(&record).into());
                listed.push(record);
            } else {
                self.release(&record.copy.extents);
                lost.push(record.copy);
            }
        }
        // Under the lock, so that a forget either keeps a copy out of the journal or follows it there.
        let _ = self.journal_jobs.send(JournalJob::Written(listed));
        drop(copies);

        if let Err(error) = written {
            tracing::warn!(folder = ?self.folder.path(), %error, copies = lost.len(), "cannot write to the disk, so objects are lost");
            // Nobody listens once the donor is closing.
            let _ = self.unwritten.send(lost);
        }
    }

    /// Extents that follow each other, on the disk and in the batch, take one call.
    fn write(&mut self, batch: &SpillBatch, parts: &[(Commit, usize)]) -> io::Result<()> {
        let mut runs = Vec::<(u64, Range<usize>)>::new();
        for &(ref copy, mut offset) in parts {
            let lens = copy.extents.iter().map(|it| it.len);
            if lens.fold(0, u64::saturating_add) != padded_len(copy) as u64 {
                return Err(io::Error::other("the master gave space of the wrong size"));
            }
            for extent in &copy.extents {
                let end = offset + extent.len as usize;
                match runs.last_mut() {
                    Some((addr, run))
                        if run.end == offset
                            && extent.addr.checked_sub(*addr) == Some(run.len() as u64) =>
                    {
                        run.end = end
                    }
                    _ => runs.push((extent.addr, offset..end)),
                }
                offset = end;
            }
        }
        for (addr, run) in runs {
            let range = addr..addr.saturating_add(run.len() as u64);
            self.stale.remove(range.clone());
            self.erasing.remove(range.clone());
            self.used.insert(range);
            self.is_dirty = true;
            self.shared.data.write(&batch.bytes[run], addr)?;
        }
        Ok(())
    }

    fn release(&mut self, extents: &[Extent]) {
        for range in extents.iter().map(range_of) {
            self.used.remove(range.clone());
            self.stale.insert(range);
        }
    }

    fn resize(&mut self) {
        let (shared, space) = (&self.shared, &mut self.space);
        if let Err(error) = space.adjust(self.used.end(), shared.memory_bytes.load(Relaxed)) {
            tracing::debug!(folder = ?self.folder.path(), %error, "cannot resize the disk");
        }
        shared.reserved_bytes.store(space.reserved(), Relaxed);
        shared.offered_bytes.store(space.offered(), Relaxed);
    }

    fn schedule_erasing(&mut self) {
        let stale = mem::take(&mut self.stale);
        for range in stale.starting_from(0) {
            self.erasing.insert(range);
        }
    }

    fn erase_for(&mut self, time: Duration) {
        let started = Instant::now();
        while started.elapsed() < time
            && let Some(range) = self.erasing.pop_first()
        {
            self.is_dirty = true;
            match self.shared.data.erase_some(range.clone()) {
                Ok(end) => self.erasing.insert(end..range.end),
                Err(error) => {
                    tracing::warn!(folder = ?self.folder.path(), %error, "cannot erase removed objects; the next start tries again");
                    self.erasing = RangeSet::default();
                }
            }
        }
    }

    /// In a thread of its own, since the buffer would fill, and drop objects, while this one waited.
    fn start_sync(&mut self) {
        if !self.is_dirty || self.syncing.as_ref().is_some_and(|it| !it.is_finished()) {
            return;
        }
        let (shared, path) = (self.shared.clone(), self.folder.path().to_owned());
        let sync = move || {
            if let Err(error) = shared.data.sync() {
                tracing::warn!(folder = ?path, %error, "cannot sync the disk, so some objects may not outlive a power cut");
            }
        };
        let thread = thread::Builder::new().name("kvferry-sync".into());
        self.syncing = thread.spawn(sync).ok();
        self.is_dirty = self.syncing.is_none();
    }

    fn close(mut self, erase_time: Duration) -> io::Result<()> {
        self.schedule_erasing();
        self.erase_for(erase_time);
        let synced = self.shared.data.sync();
        drop(self.journal_jobs);
        let recorded = self.journal_writer.join();
        let recorded = recorded.unwrap_or(Err(io::Error::other("the journal's thread panicked")));
        if recorded.is_err() {
            // The page cache may show the next donor a forget that the device never took.
            let _ = self.folder.discard();
        }
        synced.and(recorded)
    }
}
