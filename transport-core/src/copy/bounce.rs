//! Pinned buffers, through which a device copies host memory that it cannot reach in place.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tracing::warn;

use super::{Piece, device_queue::Direction};
use crate::{Device, OtherEnd, Result};

/// The usual length of a device's list, so that one fills the buffer once.
const BOUNCE_LEN: u64 = super::CopyQueue::DEVICE_LIST_LEN as u64;
/// Pieces start on such a boundary, where a device copies fastest.
const ALIGNMENT: u64 = 16;

/// One for each thread that has needed one. They are kept, since freeing pinned memory waits for
/// the whole device.
#[derive(Debug, Default)]
pub(super) struct Bounces {
    idle: Mutex<Vec<u64>>,
    refused: OnceLock<()>,
}

impl Bounces {
    /// Blocks until the copies have ended.
    ///
    /// # Safety
    ///
    /// As for [`Device::copy`], with any host memory at the end that `direction` names.
    pub(super) unsafe fn copy(
        &self,
        device: &dyn Device,
        pieces: &[Piece],
        direction: Direction,
    ) -> Result<()> {
        if pieces.is_empty() {
            return Ok(());
        }
        let Some(bounce) = self.take(device) else {
            // SAFETY: the caller vouches for the pieces.
            return unsafe { device.copy(pieces, OtherEnd::Pageable) };
        };
        let result = fillings(pieces, bounce).try_for_each(|(inward, outward)| {
            // SAFETY: the caller vouches for the outer ends, and the buffer is this thread's.
            unsafe {
                if direction == Direction::In {
                    inward.iter().for_each(|piece| piece.copy_in_host());
                    return device.copy(&outward, OtherEnd::Pinned);
                }
                device.copy(&inward, OtherEnd::Pinned)?;
                outward.iter().for_each(|piece| piece.copy_in_host());
            }
            Ok(())
        });
        self.idle.lock().push(bounce);
        result
    }

    fn take(&self, device: &dyn Device) -> Option<u64> {
        let idle = self.idle.lock().pop();
        if idle.is_some() || self.refused.get().is_some() {
            return idle;
        }
        match device.allocate_pinned(BOUNCE_LEN as usize) {
            Ok(start) => Some(start.as_ptr().expose_provenance() as u64),
            Err(error) => {
                let tell = || warn!("the driver copies pageable memory instead: {error}");
                self.refused.get_or_init(tell);
                None
            }
        }
    }
}

/// For each filling of the buffer at `bounce`, the copies into it and the copies out of it.
fn fillings(pieces: &[Piece], bounce: u64) -> impl Iterator<Item = (Vec<Piece>, Vec<Piece>)> {
    let fitting = pieces.iter().flat_map(|piece| piece.cut(|_| BOUNCE_LEN));
    let mut pieces = fitting.peekable();
    std::iter::from_fn(move || {
        let (mut inward, mut outward, mut used) = (Vec::new(), Vec::new(), 0);
        while let Some(piece) = pieces.next_if(|piece| used + piece.len <= BOUNCE_LEN) {
            let (from, to) = (bounce + used, bounce + used);
            inward.push(Piece { to, ..piece });
            outward.push(Piece { from, ..piece });
            used += piece.len.next_multiple_of(ALIGNMENT);
        }
        (used > 0).then_some((inward, outward))
    })
}
