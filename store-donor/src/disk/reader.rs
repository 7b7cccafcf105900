//! The threads that read copies back, which a load can walk away from.
//!
//! Each takes its next job by itself. The disk would idle while they waited for the runtime to hand
//! them one.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use memmap2::MmapMut;
use parking_lot::Mutex;
use store_protocol::Load;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::checksum::Copier;
use super::file::aligned;
use super::shared::{BufferedCopy, Shared};
use crate::memory::ObjectBuffers;

/// The reads that the disk has at once, and the most that each asks for.
const DEPTH: usize = 16;
const PIECE_BYTES: usize = 2 << 20;

/// What is copied at a time. A load that is given up waits for that much.
const PART_BYTES: usize = 256 << 10;

/// Jobs outlive their loads only on a disk that hangs.
const MAX_JOBS: usize = 1 << 14;

/// A copy that takes longer, queueing included, counts as lost. It is under a get's own timeout, and
/// gains a second for each so many bytes.
const TIMEOUT: Duration = Duration::from_secs(8);
const BYTES_PER_FURTHER_SECOND: u64 = 32 << 20;

/// The threads end once this is dropped.
pub(super) struct Readers(mpsc::SyncSender<ReadJob>);

struct ReadJob {
    load: Load,
    target: Arc<LoadBuffers>,
    done: oneshot::Sender<io::Result<()>>,
}

/// The lent memory of a load. The disk never writes to it, so it can be taken back at any time.
type LoadBuffers = Mutex<Option<ObjectBuffers>>;

struct Reader {
    shared: Arc<Shared>,
    piece: MmapMut,
}

/// An object on its way into the lent memory.
struct Filling<'a> {
    target: &'a LoadBuffers,
    copier: Copier,
    left: Range<usize>,
}

impl Readers {
    pub(super) fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel(MAX_JOBS);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..DEPTH {
            let (shared, piece, queue) = (shared.clone(), aligned(PIECE_BYTES)?, queue.clone());
            let thread = thread::Builder::new().name("kvferry-load".into());
            thread.spawn(move || Reader { shared, piece }.run(&queue))?;
        }
        Ok(Self(jobs))
    }

    pub(super) fn load(
        &self,
        load: Load,
        target: ObjectBuffers,
        cancel: CancellationToken,
    ) -> impl Future<Output = (ObjectBuffers, bool)> + use<> {
        let limit = TIMEOUT + Duration::from_secs(load.len / BYTES_PER_FURTHER_SECOND);
        let (target, (done, read)) = (Arc::new(Mutex::new(Some(target))), oneshot::channel());
        // A job that finds no room is dropped, which `read` tells.
        let _ = self.0.try_send(ReadJob {
            load,
            target: target.clone(),
            done,
        });
        async move {
            let is_full = |_| io::Error::other("too many reads are waiting for it");
            let read = async { timeout(limit, read).await?.map_err(is_full)? };
            let ended = cancel.run_until_cancelled(read).await;
            if let Some(Err(error)) = &ended {
                tracing::warn!(%error, "cannot read an object from the disk, so it is lost");
            }
            let target = target.lock().take().expect("only this takes it");
            (target, matches!(ended, Some(Ok(()))))
        }
    }
}

impl Reader {
    fn run(mut self, queue: &Mutex<mpsc::Receiver<ReadJob>>) {
        let next = || queue.lock().recv();
        while let Ok(ReadJob { load, target, done }) = next() {
            if !done.is_closed() {
                let _ = done.send(self.read(&load, &target));
            }
        }
    }

    fn read(&mut self, load: &Load, target: &LoadBuffers) -> io::Result<()> {
        let copies = self.shared.copies.lock();
        let buffered = copies.buffered.get(&load.source).cloned();
        let written = copies.written.get(load.source);
        drop(copies);
        let mut filling = Filling {
            target,
            copier: Copier::new(),
            left: 0..load.len as usize,
        };
        if let Some(BufferedCopy { batch, offset }) = buffered {
            return filling.append(&batch.bytes[offset..]);
        }
        let written = written.ok_or_else(|| io::Error::other("it never got there"))?;
        for extent in &load.from {
            for start in (0..extent.len).step_by(PIECE_BYTES) {
                let piece =
                    &mut self.piece[..(extent.len - start).min(PIECE_BYTES as u64) as usize];
                (self.shared.data).read(piece, extent.addr.saturating_add(start))?;
                filling.append(piece)?;
            }
        }
        match filling.copier.checksum() == written.checksum {
            true => Ok(()),
            false => Err(io::Error::other("its bytes do not fit its checksum")),
        }
    }
}

impl Filling<'_> {
    /// Takes the object's next bytes, and passes over any that follow its end.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        for part in bytes[..bytes.len().min(self.left.len())].chunks(PART_BYTES) {
            let mut target = self.target.lock();
            let target =
                (target.as_mut()).ok_or_else(|| io::Error::other("the load was given up"))?;
            target.copy_in_with(self.left.start, part, |piece, at, part| {
                self.copier.copy(piece, at, part)
            });
            self.left.start += part.len();
        }
        Ok(())
    }
}
