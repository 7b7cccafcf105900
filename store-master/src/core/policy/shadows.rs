//! What stores of other sizes would miss: the same policy, run on a sample of the keys.
//!
//! A shadow that sees one key in `n` has an `n`th of the room, and each of its misses stands for
//! `n`. Hits are not counted, since a few keys have most of them and the sample may lack those.

use std::iter;

use hashbrown::HashMap;
use slab::Slab;

use super::queues::EvictionQueues;
use super::score::{Mark, Scorer};
use crate::core::ids::Slot;
use crate::core::tables::Paged;

/// The shadows' sizes, in percent of the store's. The one of its own size shows their common error.
pub(crate) const SIZES: [u32; 4] = [50, 100, 200, 400];
pub(crate) const OWN_SIZE: usize = 1;

/// The blocks that each shadow has missed, scaled up to all the keys.
pub(crate) type Misses = [u64; SIZES.len()];

/// The sample is halved past this, which bounds the shadows' memory to about 2 MiB.
const MAX_SAMPLES: usize = 1 << 14;
/// It is doubled again while the store has fewer sampled keys than this.
const MIN_SAMPLES: usize = MAX_SAMPLES / 64;
/// More than one key in this many would cost calls too much time.
const MIN_STRIDE: u64 = 16;

pub(super) struct Shadows {
    /// A power of two.
    stride: u64,
    capacity: u64,
    by_hash: HashMap<u64, Slot>,
    samples: Slab<Sample>,
    /// In the order of `samples`.
    marks: Paged<Mark>,
    shadows: [Shadow; SIZES.len()],
}

struct Sample {
    hash: u64,
    bytes: u64,
    is_held: [bool; SIZES.len()],
}

#[derive(Default)]
struct Shadow {
    order: EvictionQueues,
    used_bytes: u64,
    misses: u64,
}

impl Default for Shadows {
    fn default() -> Self {
        Self {
            stride: MIN_STRIDE,
            capacity: 0,
            by_hash: HashMap::new(),
            samples: Slab::new(),
            marks: Paged::default(),
            shadows: Default::default(),
        }
    }
}

impl Shadows {
    pub(super) fn misses(&self) -> Misses {
        self.shadows.each_ref().map(|it| it.misses)
    }

    /// Follows a store that has `population` objects in `capacity` bytes.
    pub(super) fn fit(&mut self, capacity: u64, population: usize) {
        self.capacity = capacity;
        if population as u64 / self.stride < MIN_SAMPLES as u64
            && self.samples.len() < MAX_SAMPLES / 4
        {
            self.stride = MIN_STRIDE.max(self.stride / 2);
        }
    }

    pub(super) fn is_sampled(&self, hash: u64) -> bool {
        hash & (self.stride - 1) == 0
    }

    /// A request needed the sampled key with this hash, whose copies take `bytes`.
    pub(super) fn need(&mut self, hash: u64, bytes: u64, mark: Mark, by: Scorer<'_>) {
        let slot = *self.by_hash.entry(hash).or_insert_with(|| {
            let is_held = Default::default();
            Slot(self.samples.insert(Sample {
                hash,
                bytes,
                is_held,
            }) as u32)
        });
        let at = slot.0 as usize;
        *self.marks.get_or_blank(slot.0) = mark;

        for size in 0..SIZES.len() {
            self.shadows[size].order.withhold(slot);
            if self.samples[at].is_held[size] || self.admit(size, at, by) {
                let by = Scorer {
                    marks: &self.marks,
                    ..by
                };
                self.shadows[size].order.offer(slot, iter::once(0), by);
            }
        }
        self.drop_if_unheld(slot);
        if self.samples.len() > MAX_SAMPLES {
            self.halve();
        }
    }

    /// No store has the key with this hash any more, whatever its size.
    pub(super) fn forget(&mut self, hash: u64) {
        if let Some(&slot) = self.by_hash.get(&hash) {
            (0..SIZES.len()).for_each(|size| self.release(size, slot));
            self.drop_if_unheld(slot);
        }
    }

    /// Counts a miss, and says whether the shadow then keeps the sample.
    fn admit(&mut self, size: usize, at: usize, by: Scorer<'_>) -> bool {
        let room = u128::from(self.capacity / self.stride) * u128::from(SIZES[size]) / 100;
        let (bytes, claim) = (
            self.samples[at].bytes,
            by.claim(self.marks[at as u32].rhythm),
        );
        self.shadows[size].misses += self.stride;
        if u128::from(bytes) > room {
            return false;
        }
        while u128::from(self.shadows[size].used_bytes) + u128::from(bytes) > room {
            let by = Scorer {
                marks: &self.marks,
                ..by
            };
            let victim = self.shadows[size].order.victim(0, by);
            let Some((victim, _)) = victim.filter(|&(_, worth)| worth <= claim) else {
                return false;
            };
            self.release(size, victim);
            self.drop_if_unheld(victim);
        }
        self.shadows[size].used_bytes += bytes;
        self.samples[at].is_held[size] = true;
        true
    }

    fn release(&mut self, size: usize, slot: Slot) {
        let sample = &mut self.samples[slot.0 as usize];
        if std::mem::take(&mut sample.is_held[size]) {
            self.shadows[size].order.withhold(slot);
            self.shadows[size].used_bytes -= sample.bytes;
        }
    }

    fn drop_if_unheld(&mut self, slot: Slot) {
        if !self.samples[slot.0 as usize].is_held.contains(&true) {
            self.by_hash
                .remove(&self.samples.remove(slot.0 as usize).hash);
        }
    }

    fn halve(&mut self) {
        self.stride *= 2;
        let hashes = self.samples.iter().map(|(_, sample)| sample.hash);
        for hash in Vec::from_iter(hashes.filter(|&it| !self.is_sampled(it))) {
            self.forget(hash);
        }
    }
}
