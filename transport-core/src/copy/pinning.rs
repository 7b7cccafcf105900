//! Pinning the library's own host memory, so that devices copy it in place.
//!
//! The driver holds a lock while it pins, for which the application's launches wait. So memory is
//! pinned in short steps with pauses between them, and only where a copy has touched it: that also
//! leaves alone the pages that their owner has yet to commit.

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU8, Ordering},
    },
    thread,
    time::Instant,
};

use super::{DeviceQueue, Piece, device_queue::Direction};
use crate::Region;

/// Pinning this much takes about 3 ms.
const STEP_LEN: u64 = 32 << 20;

const UNTOUCHED: u8 = 0;
/// It stays so if the driver refuses.
const WANTED: u8 = 1;
const PINNED: u8 = 2;

/// Which steps of one mapping are pinned.
#[derive(Debug)]
pub(crate) struct PinnedPages {
    addr: u64,
    steps: Box<[AtomicU8]>,
    /// The first device to copy the memory pins it for all.
    queue: OnceLock<&'static DeviceQueue>,
    /// It must outlast the pins, which end in the background.
    mapping: Arc<dyn Any + Send + Sync>,
}

impl PinnedPages {
    /// For the `len` bytes at `addr`, which `mapping` keeps.
    pub(crate) fn new(addr: usize, len: usize, mapping: Arc<dyn Any + Send + Sync>) -> Self {
        let steps = 0..(len as u64).div_ceil(STEP_LEN);
        Self {
            addr: addr as u64,
            steps: steps.map(|_| AtomicU8::new(UNTOUCHED)).collect(),
            queue: OnceLock::new(),
            mapping,
        }
    }
}

impl DeviceQueue {
    /// Divides `pieces` into those whose end in `host` is pinned and the others, and asks for the
    /// others to be pinned. No piece spans two steps, which the driver would refuse.
    pub(super) fn sort_by_pins(
        &'static self,
        pieces: &[Piece],
        direction: Direction,
        host: &Region,
    ) -> (Vec<Piece>, Vec<Piece>) {
        let pins = host.memory().pins().expect("a list names no other");
        let offset = |piece: &Piece| direction.host_end(piece) - pins.addr;
        let within_step = |piece: &Piece| piece.cut(|rest| STEP_LEN - offset(rest) % STEP_LEN);
        pieces.iter().flat_map(within_step).partition(|piece| {
            let step = (offset(piece) / STEP_LEN) as usize;
            let state = pins.steps[step].load(Ordering::Acquire);
            if state == UNTOUCHED
                && pins.steps[step].fetch_max(WANTED, Ordering::Relaxed) == UNTOUCHED
            {
                let (queue, host) = (*pins.queue.get_or_init(|| self), host.clone());
                queue.pinner.spawn(move || queue.pin(&host, step));
            }
            state == PINNED
        })
    }

    fn pin(&self, host: &Region, step: usize) {
        let pins = host.memory().pins().expect("a list names no other");
        let offset = step as u64 * STEP_LEN;
        let (addr, len) = (pins.addr + offset, STEP_LEN.min(host.len() as u64 - offset));
        // A page that is pinned cannot become part of a huge one.
        host.prepare(addr, len as usize);
        let (is_writable, started) = (host.memory().is_writable(), Instant::now());
        // SAFETY: the range is in the mapping, which `pins` keeps until it has been unpinned.
        match unsafe { self.device().pin(addr, len as usize, is_writable) } {
            Ok(()) => pins.steps[step].store(PINNED, Ordering::Release),
            Err(error) => self.tell_of_no_pin(is_writable, &error),
        }
        thread::sleep(started.elapsed());
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        let Some(&queue) = self.queue.get() else {
            return;
        };
        let steps = (self.addr..).step_by(STEP_LEN as usize).zip(&self.steps);
        let pinned = steps.filter(|(_, state)| state.load(Ordering::Acquire) == PINNED);
        let pinned: Vec<_> = pinned.map(|(addr, _)| addr).collect();
        let mapping = self.mapping.clone();
        queue.pinner.spawn(move || {
            for addr in pinned {
                // SAFETY: each copy of pinned memory holds its region, and that has gone.
                unsafe { queue.device().unpin(addr) };
            }
            drop(mapping);
        });
    }
}
