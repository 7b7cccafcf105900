//! Reading copies back, on blocking threads that a load can walk away from.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use memmap2::MmapMut;
use parking_lot::Mutex;
use store_protocol::Load;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Shelf, Stored, aligned, digest};
use crate::memory::Scattered;

/// The reads that the disk has at once, and the most that each asks for.
const DEPTH: usize = 16;
const PIECE_BYTES: usize = 2 << 20;

/// A copy that takes longer, queueing included, counts as lost. It is under a get's own timeout, and
/// gains a second for each so many bytes.
const TIMEOUT: Duration = Duration::from_secs(8);
const BYTES_PER_FURTHER_SECOND: u64 = 32 << 20;

pub(super) struct Readers {
    shelf: Arc<Shelf>,
    turns: Arc<Semaphore>,
    spare_pieces: Mutex<Vec<MmapMut>>,
}

/// The lent memory of a load. The disk never writes to it, so it can be taken back at any time.
type Target = Mutex<Option<Scattered>>;

impl Readers {
    pub(super) fn new(shelf: Arc<Shelf>) -> Self {
        Self {
            shelf,
            turns: Arc::new(Semaphore::new(DEPTH)),
            spare_pieces: Mutex::default(),
        }
    }

    pub(super) async fn load(
        self: Arc<Self>,
        load: Load,
        target: Scattered,
        cancel: CancellationToken,
    ) -> (Scattered, bool) {
        let limit = TIMEOUT + Duration::from_secs(load.len / BYTES_PER_FURTHER_SECOND);
        let target = Arc::new(Mutex::new(Some(target)));
        let read = async {
            let turn = self.turns.clone().acquire_owned().await;
            let target = target.clone();
            let read = move || {
                let _turn = turn;
                self.read(&load, &target)
            };
            spawn_blocking(read).await?
        };
        let ended = cancel
            .run_until_cancelled(async { timeout(limit, read).await? })
            .await;
        if let Some(Err(error)) = &ended {
            tracing::warn!(%error, "cannot read an object from the disk, so it is lost");
        }
        let target = target.lock().take().expect("only this takes it");
        (target, matches!(ended, Some(Ok(()))))
    }

    fn read(&self, load: &Load, target: &Target) -> io::Result<()> {
        let stored = self.shelf.copies.lock().get(&load.source).cloned();
        match stored.ok_or_else(|| io::Error::other("it never got there"))? {
            Stored::Buffered(batch, offset) => copy_in(target, 0, &batch.bytes[offset..]),
            Stored::Written { checksum } => {
                let spare = self.spare_pieces.lock().pop();
                let mut piece = spare.map_or_else(|| aligned(PIECE_BYTES), Ok)?;
                let found = self.read_through(&mut piece, load, target);
                self.spare_pieces.lock().push(piece);
                match found? == checksum {
                    true => Ok(()),
                    false => Err(io::Error::other("its bytes do not fit its checksum")),
                }
            }
        }
    }

    /// Returns the checksum of what it has read.
    fn read_through(&self, piece: &mut [u8], load: &Load, target: &Target) -> io::Result<u64> {
        let (mut digest, mut done) = (digest(), 0);
        for extent in &load.from {
            for start in (0..extent.len).step_by(piece.len()) {
                let len = (extent.len - start).min(piece.len() as u64);
                let addr = extent.addr.saturating_add(start);
                self.shelf
                    .data
                    .read_exact_at(&mut piece[..len as usize], addr)?;
                let bytes = &piece[..len.min(load.len - done) as usize];
                digest.update(bytes);
                copy_in(target, done as usize, bytes)?;
                done += bytes.len() as u64;
            }
        }
        Ok(digest.finalize())
    }
}

fn copy_in(target: &Target, offset: usize, bytes: &[u8]) -> io::Result<()> {
    let mut target = target.lock();
    let target = target
        .as_mut()
        .ok_or_else(|| io::Error::other("the load was given up"))?;
    target.copy_in(offset, bytes);
    Ok(())
}
