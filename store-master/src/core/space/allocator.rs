//! The free space of one donor.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use smallvec::SmallVec;
use store_protocol::Extent;

pub(crate) type Extents = SmallVec<[Extent; 1]>;

/// Hands out lists of extents, so that it refuses only when too few bytes are free.
#[derive(Default)]
pub(crate) struct Allocator {
    /// Each hole's length, by its address. No two touch.
    holes: BTreeMap<u64, u64>,
    /// The same holes as (length, address).
    by_len: BTreeSet<(u64, u64)>,
    free_bytes: u64,
}

/// The space that a value of `len` bytes takes: at most 1/32 and at most 4 KiB more.
///
/// Without rounding, values of odd sizes would grind a full store into ever smaller holes.
pub(crate) fn footprint(len: u64) -> u64 {
    let granule = 1 << (len / 32).clamp(1, 4096).ilog2();
    len.checked_next_multiple_of(granule).unwrap_or(u64::MAX)
}

impl Allocator {
    /// All of `memory` is free.
    pub(crate) fn new(memory: Extent) -> Self {
        let mut allocator = Self::default();
        allocator.add_hole(memory.addr, memory.len);
        allocator
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// Takes `len` bytes in as few extents as the holes allow.
    pub(crate) fn allocate(&mut self, len: u64) -> Option<Extents> {
        if len > self.free_bytes {
            return None;
        }
        let mut extents = Extents::new();
        let mut left = len;
        while left > 0 {
            let best_fit = self.by_len.range((left, 0)..).next();
            let &(hole, addr) = best_fit.or(self.by_len.last())?;
            let len = hole.min(left);
            self.remove_hole(addr, hole);
            self.add_hole(addr + len, hole - len);
            extents.push(Extent { addr, len });
            left -= len;
        }
        Some(extents)
    }

    /// Takes just `extent`, and says whether all of that was free.
    pub(crate) fn take(&mut self, Extent { addr, len }: Extent) -> bool {
        let Some((&start, &hole)) = self.holes.range(..=addr).next_back() else {
            return false;
        };
        let Some(end) = addr.checked_add(len).filter(|&it| it <= start + hole) else {
            return false;
        };
        self.remove_hole(start, hole);
        self.add_hole(start, addr - start);
        self.add_hole(end, start + hole - end);
        true
    }

    /// Takes back what [`allocate`](Self::allocate) gave.
    pub(crate) fn free(&mut self, extents: &[Extent]) {
        for extent in extents {
            let (mut start, mut end) = (extent.addr, extent.addr + extent.len);
            if let Some((&addr, &len)) = self.holes.range(..end).next_back() {
                assert!(addr + len <= start, "{extent:?} was free already");
                if addr + len == start {
                    self.remove_hole(addr, len);
                    start = addr;
                }
            }
            if let Some(&len) = self.holes.get(&end) {
                self.remove_hole(end, len);
                end += len;
            }
            self.add_hole(start, end - start);
        }
    }

    /// Takes out what is free within `range`.
    pub(crate) fn withdraw(&mut self, range: Range<u64>) -> Vec<Extent> {
        let mut taken = Vec::new();
        while let Some((&addr, &len)) = self.holes.range(..range.end).next_back()
            && (addr + len).min(range.end) > range.start
        {
            let (start, end) = (addr.max(range.start), (addr + len).min(range.end));
            self.remove_hole(addr, len);
            self.add_hole(addr, start - addr);
            self.add_hole(end, addr + len - end);
            taken.push(Extent {
                addr: start,
                len: end - start,
            });
        }
        taken
    }

    fn add_hole(&mut self, addr: u64, len: u64) {
        if len > 0 {
            self.holes.insert(addr, len);
            self.by_len.insert((len, addr));
            self.free_bytes += len;
        }
    }

    fn remove_hole(&mut self, addr: u64, len: u64) {
        self.holes.remove(&addr);
        self.by_len.remove(&(len, addr));
        self.free_bytes -= len;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const BYTES: usize = 300;

    /// The lengths of the free runs in a map of which bytes are taken.
    fn free_runs(taken: &[bool]) -> Vec<u64> {
        let runs = taken.split(|&taken| taken).map(|run| run.len() as u64);
        runs.filter(|&len| len > 0).collect()
    }

    proptest! {
        #[test]
        fn agrees_with_a_map_of_every_byte(
            base in prop_oneof![Just(0), Just(u64::MAX - BYTES as u64)],
            steps in prop::collection::vec((1..80_u64, any::<Option<Index>>()), 0..120),
        ) {
            let memory = Extent { addr: base, len: BYTES as u64 };
            let mut allocator = Allocator::new(memory);
            let mut taken = [false; BYTES];
            let mut live = Vec::<Extents>::new();
            let bytes_of = |extents: &Extents| -> Vec<usize> {
                let addresses = extents.iter().flat_map(|it| it.addr..it.addr + it.len);
                addresses.map(|addr| (addr - base) as usize).collect()
            };

            for (len, freed) in steps {
                let mut runs = free_runs(&taken);
                prop_assert_eq!(allocator.holes.values().copied().collect::<Vec<_>>(), &runs[..]);
                prop_assert_eq!(allocator.free_bytes(), runs.iter().sum::<u64>());

                if let Some(freed) = freed.filter(|_| !live.is_empty()) {
                    let extents = live.swap_remove(freed.index(live.len()));
                    bytes_of(&extents).into_iter().for_each(|at| taken[at] = false);
                    allocator.free(&extents);
                    continue;
                }
                runs.sort_unstable_by(|a, b| b.cmp(a));
                let fewest = (1..=runs.len()).find(|&n| runs[..n].iter().sum::<u64>() >= len);
                let extents = allocator.allocate(len);
                prop_assert_eq!(extents.as_ref().map(Extents::len), fewest);
                if let Some(extents) = extents {
                    prop_assert_eq!(bytes_of(&extents).len() as u64, len);
                    for at in bytes_of(&extents) {
                        prop_assert!(!std::mem::replace(&mut taken[at], true));
                    }
                    live.push(extents);
                }
            }
            let mut rebuilt = Allocator::new(memory);
            for extent in live.into_iter().flatten() {
                prop_assert!(rebuilt.take(extent) && !rebuilt.take(extent));
            }
            prop_assert_eq!(rebuilt.holes, allocator.holes);
        }

        #[test]
        fn padding_is_at_most_a_thirty_second(len in any::<u64>(), shift in 0..64_u32) {
            let len = len >> shift;
            prop_assert!(footprint(len) - len <= (len / 32).min(4095));
        }
    }
}
