//! What a journal lists, read in such a way that reading it again costs little more than its changes.

use std::cmp::Reverse;
use std::ops::Range;
use std::{io, mem};

use store_protocol::{Commit, Id};

use super::file::DiskFile;
use super::ranges::{RangeSet, range_of};
use super::record::{decode_intact, intact_records};
use super::shared::WrittenCopy;
use crate::packed::PackedMap;

#[derive(Default)]
pub(super) struct JournalIndex {
    /// The journal as it was read.
    pub(super) bytes: Vec<u8>,
    /// The place of each record, in the order of the file.
    pub(super) in_order: Vec<(Id, Range<u64>)>,
    pub(super) places: PackedMap<Range<u64>>,
    pub(super) copies: PackedMap<WrittenCopy>,
    /// The space that the copies take in the data file.
    pub(super) used: RangeSet,
}

impl JournalIndex {
    /// Reads the journal as it is now, and hands over the copies that are new. Those that do not lie
    /// below `capacity` are left out.
    pub(super) fn update(
        &mut self,
        journal: &dyn DiskFile,
        donor: u64,
        capacity: u64,
        mut take_new: impl FnMut(Commit),
    ) -> io::Result<()> {
        let mut bytes = vec![0; journal.len()? as usize];
        journal.read(&mut bytes, 0)?;
        let before = mem::replace(&mut self.bytes, bytes);
        self.drop_changed_since(&before);

        let mut found = self.records_between(donor);
        // A power cut may keep a record and lose the forget of the copy whose space that took.
        found.sort_unstable_by_key(|&(placement, _)| Reverse(placement));
        for (placement, place) in found {
            // Decoded anew, since all of them at once would take several times the index's memory.
            let record = decode_intact(&self.bytes[place.start as usize..place.end as usize]);
            let ranges = || record.copy.extents.iter().map(range_of);
            if self.places.get(placement).is_none()
                && ranges().all(|it| it.end <= capacity && !self.used.overlaps(&it))
            {
                ranges().for_each(|it| self.used.insert(it));
                self.copies.insert(placement, &(&record).into());
                self.places.insert(placement, &place);
                self.in_order.push((placement, place));
                take_new(record.copy);
            }
        }
        // This sort passes over the part that is in order.
        self.in_order.sort_by_key(|(_, place)| place.start);
        Ok(())
    }

    fn drop_changed_since(&mut self, before: &[u8]) {
        let has_changed = |(_, place): &mut (Id, Range<u64>)| {
            let place = place.start as usize..place.end as usize;
            self.bytes.get(place.clone()) != before.get(place)
        };
        for (placement, _) in self.in_order.extract_if(.., has_changed) {
            self.places.remove(placement);
            if let Some(WrittenCopy { extents, .. }) = self.copies.remove(placement) {
                extents.iter().for_each(|it| self.used.remove(range_of(it)));
            }
        }
    }

    /// The placements and places of the records between those that are listed.
    fn records_between(&self, donor: u64) -> Vec<(Id, Range<u64>)> {
        let records_in = |Range { start, end }: Range<u64>| {
            let records = intact_records(donor, &self.bytes[start as usize..end as usize]);
            records.map(move |(record, place)| {
                (
                    record.copy.placement,
                    start + place.start..start + place.end,
                )
            })
        };
        self.gaps().flat_map(records_in).collect()
    }

    /// The parts of the journal that hold no listed record.
    pub(super) fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        let len = self.bytes.len() as u64;
        let places = self.in_order.iter().map(|(_, place)| place.clone());
        let gap_before =
            |end: &mut u64, place: Range<u64>| Some(mem::replace(end, place.end)..place.start);
        let gaps = places.chain(std::iter::once(len..len)).scan(0, gap_before);
        gaps.filter(|it| !it.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashMap};
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use store_protocol::Extent;

    use super::super::journal::Journal;
    use super::super::record::Record;
    use super::*;

    const DONOR: u64 = 7;
    const BLOCKS: u64 = 16;

    proptest! {
        #[test]
        fn an_update_finds_what_a_first_reading_does(rounds in vec(vec((0..BLOCKS, 0..3_usize), 0..20), 1..4)) {
            let file = Arc::new(tempfile::tempfile().unwrap());
            let mut journal = Journal::open(file.clone(), DONOR, &mut JournalIndex::default()).unwrap();
            let (mut updated, mut owners, mut serial) = (JournalIndex::default(), HashMap::new(), 0);
            for edits in rounds {
                for (addr, key_len) in edits {
                    journal.erase(owners.remove(&addr).as_slice()).unwrap();
                    serial += 1;
                    let copy = Commit {
                        placement: Id { epoch: 1, serial },
                        key: vec![b'k'; key_len].into(),
                        extents: vec![Extent { addr, len: 1 }],
                        ..Commit::default()
                    };
                    if key_len > 0 {
                        owners.insert(addr, copy.placement);
                        journal.list(&Record { copy, checksum: serial }).unwrap();
                    }
                }
                let mut fresh = JournalIndex::default();
                fresh.update(&*file, DONOR, BLOCKS, drop).unwrap();
                updated.update(&*file, DONOR, BLOCKS, drop).unwrap();
                prop_assert_eq!(BTreeSet::from_iter(updated.copies.iter().map(|(id, _)| id)), owners.values().copied().collect());
                prop_assert_eq!(&updated.in_order, &fresh.in_order);
                prop_assert!(updated.places.iter().eq(fresh.places.iter()));
                prop_assert!(updated.used.starting_from(0).eq(fresh.used.starting_from(0)));
            }
        }
    }
}
