//! Sets of a file's bytes.

use std::ops::Range;

use store_protocol::{Extent, Id};

use crate::packed::{Pack, PackedMap, Packer, Unpacker};

/// The end of each range by its start. No two of them touch. They are packed, since a disk that has
/// lost many copies has about as many ranges as it has left.
#[derive(Debug, Default)]
pub(super) struct RangeSet(PackedMap<End>);

#[derive(Debug)]
struct End(u64);

impl RangeSet {
    pub(super) fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some(other) = self.last_before(end.saturating_add(1))
            && other.end >= start
        {
            self.0.remove(key(other.start));
            (start, end) = (start.min(other.start), end.max(other.end));
        }
        self.0.insert(key(start), &End(end));
    }

    pub(super) fn remove(&mut self, range: Range<u64>) {
        while let Some(other) = self.overlap_with(&range) {
            self.0.remove(key(other.start));
            self.insert(other.start..range.start);
            self.insert(range.end..other.end);
        }
    }

    pub(super) fn overlaps(&self, range: &Range<u64>) -> bool {
        self.overlap_with(range).is_some()
    }

    pub(super) fn pop_first(&mut self) -> Option<Range<u64>> {
        let first = self.starting_from(0).next()?;
        self.0.remove(key(first.start));
        Some(first)
    }

    pub(super) fn starting_from(&self, from: u64) -> impl Iterator<Item = Range<u64>> {
        (self.0.iter_after(from.checked_sub(1).map(key))).map(|(start, End(end))| start.serial..end)
    }

    /// The bytes below `end` that it lacks.
    pub(super) fn gaps_below(&self, end: u64) -> Self {
        let mut gaps = Self::default();
        gaps.insert(0..end);
        self.starting_from(0).for_each(|it| gaps.remove(it));
        gaps
    }

    /// Where its last range ends.
    pub(super) fn end(&self) -> u64 {
        self.last_before(u64::MAX).map_or(0, |it| it.end)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    fn overlap_with(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let last = self.last_before(range.end)?;
        (last.end > range.start && !range.is_empty()).then_some(last)
    }

    fn last_before(&self, limit: u64) -> Option<Range<u64>> {
        let (start, End(end)) = self.0.last_up_to(key(limit.checked_sub(1)?))?;
        Some(start.serial..end)
    }
}

impl Pack for End {
    fn pack(&self, start: Id, packer: &mut Packer<'_>) {
        packer.number(self.0 - start.serial);
    }

    fn unpack(start: Id, unpacker: &mut Unpacker<'_>) -> Self {
        Self(start.serial + unpacker.number())
    }
}

/// The map goes by ids, so offsets pass for the serial numbers of one epoch.
fn key(serial: u64) -> Id {
    Id { epoch: 0, serial }
}

pub(super) fn range_of(extent: &Extent) -> Range<u64> {
    extent.addr..extent.addr.saturating_add(extent.len)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_holds_what_a_set_of_bits_does(edits in vec((any::<bool>(), 0..64_u64, 0..64_u64), 0..20)) {
            let bits_of = |range: Range<u64>| range.fold(0, |bits, at| bits | 1_u64 << at);
            let (mut ranges, mut bits) = (RangeSet::default(), 0);
            for (is_insert, start, end) in edits {
                let edited = bits_of(start..end);
                prop_assert_eq!(ranges.overlaps(&(start..end)), bits & edited != 0);
                match is_insert {
                    true => ranges.insert(start..end),
                    false => ranges.remove(start..end),
                }
                bits = if is_insert { bits | edited } else { bits & !edited };
            }
            prop_assert_eq!(ranges.0.len() as u32, (bits & !(bits << 1)).count_ones());
            prop_assert_eq!(ranges.gaps_below(64).starting_from(0).map(bits_of).sum::<u64>(), !bits);
            prop_assert_eq!(std::iter::from_fn(|| ranges.pop_first()).map(bits_of).sum::<u64>(), bits);
        }
    }
}
