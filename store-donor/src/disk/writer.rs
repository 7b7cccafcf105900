//! The thread that writes. There is one, so that a copy lands after the one whose space it took.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;

use store_protocol::Commit;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::folder::Folder;
use super::journal::{Journal, Record};
use super::{Batch, Shelf, Stored, checksum, padded_len};

pub(super) enum Job {
    Write {
        batch: Arc<Batch>,
        /// Each copy, and where in the batch its bytes start.
        parts: Vec<(Commit, usize)>,
    },
    Close {
        is_doubtful: bool,
        done: oneshot::Sender<io::Result<()>>,
    },
}

pub(super) struct Writer {
    shelf: Arc<Shelf>,
    folder: Folder,
    journal: Journal,
    unwritten: UnboundedSender<Vec<Commit>>,
}

impl Writer {
    pub(super) fn start(
        shelf: Arc<Shelf>,
        folder: Folder,
        journal: Journal,
        unwritten: UnboundedSender<Vec<Commit>>,
    ) -> io::Result<mpsc::Sender<Job>> {
        let (jobs, queue) = mpsc::channel();
        let writer = Self {
            shelf,
            folder,
            journal,
            unwritten,
        };
        thread::Builder::new()
            .name("kvferry-disk".into())
            .spawn(|| writer.run(queue))?;
        Ok(jobs)
    }

    fn run(mut self, queue: mpsc::Receiver<Job>) {
        for job in queue {
            match job {
                Job::Write { batch, parts } => self.store(&batch, parts),
                // The folder is free for the next donor by the time that the answer arrives.
                Job::Close { is_doubtful, done } => {
                    return drop(done.send(self.close(is_doubtful)));
                }
            }
        }
    }

    fn store(&mut self, batch: &Batch, parts: Vec<(Commit, usize)>) {
        if let Err(error) = self.write(batch, &parts) {
            tracing::warn!(folder = ?self.folder.path(), %error, copies = parts.len(), "cannot write to the disk, so objects are lost");
            let mut copies = self.shelf.copies.lock();
            parts
                .iter()
                .for_each(|(copy, _)| _ = copies.remove(&copy.placement));
            // Nobody listens once the donor is closing.
            let _ = self
                .unwritten
                .send(parts.into_iter().map(|(copy, _)| copy).collect());
            return;
        }

        let record = |(copy, offset): (Commit, usize)| Record {
            checksum: checksum(&[&batch.bytes[offset..][..copy.len as usize]]),
            copy,
        };
        let records: Vec<_> = parts.into_iter().map(record).collect();
        let mut copies = self.shelf.copies.lock();
        for &Record { ref copy, checksum } in &records {
            copies
                .entry(copy.placement)
                .and_modify(|it| *it = Stored::Written { checksum });
        }
        let live_copies = copies.len();
        drop(copies);

        let mut listed = self.journal.append(&records);
        if self.journal.is_bloated(live_copies) {
            listed = listed.and(self.rewrite_journal());
        }
        if let Err(error) = listed {
            tracing::warn!(folder = ?self.folder.path(), %error, "cannot write the journal, so some objects will not outlive a restart");
        }
    }

    /// Extents that follow each other on the disk take one call.
    fn write(&self, batch: &Batch, parts: &[(Commit, usize)]) -> io::Result<()> {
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
                        if extent.addr.checked_sub(*addr) == Some(run.len() as u64) =>
                    {
                        run.end = end
                    }
                    _ => runs.push((extent.addr, offset..end)),
                }
                offset = end;
            }
        }
        let write = |(addr, run): (u64, Range<usize>)| {
            self.shelf.data.write_all_at(&batch.bytes[run], addr)
        };
        runs.into_iter().try_for_each(write)
    }

    fn rewrite_journal(&mut self) -> io::Result<()> {
        let copies = &self.shelf.copies;
        self.journal.rewrite(|id| copies.lock().contains_key(&id))
    }

    fn close(mut self, is_doubtful: bool) -> io::Result<()> {
        self.shelf.data.sync_data()?;
        self.rewrite_journal()?;
        match is_doubtful {
            true => Ok(()),
            false => self.folder.mark_closed(),
        }
    }
}
