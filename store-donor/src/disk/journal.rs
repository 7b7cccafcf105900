//! The file `journal`, which lists the copies that have reached the data file.
//!
//! It holds [records](super::record), with zeros between them. A forget overwrites its copy's record
//! with zeros. That needs no space and takes the key along, and no damage can undo it. Later records
//! fill the gaps, so the file is never rewritten.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use prost::Message;
use store_protocol::Id;

use super::file::DiskFile;
use super::index::JournalIndex;
use super::ranges::RangeSet;
use super::record::{Record, seal};
use crate::packed::PackedMap;

const LEAST_GROWTH_BYTES: u64 = 16 << 10;

pub(super) struct Journal {
    file: Arc<dyn DiskFile>,
    donor: u64,
    len: u64,
    places: PackedMap<Range<u64>>,
    gaps: RangeSet,
    gap_bytes: u64,
    /// Where the search for a gap goes on, so that records of one time share pages.
    cursor: u64,
}

impl Journal {
    /// From then on it durably lists no other copies than those of `index`, which is up to date.
    pub(super) fn open(
        file: Arc<dyn DiskFile>,
        donor: u64,
        index: &mut JournalIndex,
    ) -> io::Result<Self> {
        let mut journal = Self {
            file,
            donor,
            len: index.bytes.len() as u64,
            places: mem::take(&mut index.places),
            gaps: RangeSet::default(),
            gap_bytes: 0,
            cursor: 0,
        };
        for gap in index.gaps() {
            journal.clear(gap, &index.bytes)?;
        }
        // A killed donor leaves forgets in the page cache, which now count as done.
        journal.sync()?;
        Ok(journal)
    }

    pub(super) fn list(&mut self, record: &Record) -> io::Result<()> {
        let bytes = seal(self.donor, &record.encode_to_vec());
        let place = self.make_room(bytes.len() as u64)?;
        // A write that fails may have landed, so its place is erased like any other.
        self.places.insert(record.copy.placement, &place);
        self.file.write(&bytes, place.start)
    }

    /// Says whether any of them was listed.
    pub(super) fn erase(&mut self, placements: &[Id]) -> io::Result<bool> {
        let mut erased = RangeSet::default();
        let places = placements.iter().filter_map(|&it| self.places.remove(it));
        places.for_each(|it| erased.insert(it));
        for place in erased.starting_from(0) {
            self.file.write_zeros(place.clone())?;
            self.add_gap(place);
        }
        Ok(!erased.is_empty())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    /// Makes a gap of a part of the file, whose `contents` may be the remains of records.
    fn clear(&mut self, place: Range<u64>, contents: &[u8]) -> io::Result<()> {
        let contents = &contents[place.start as usize..place.end as usize];
        if let Some(last) = contents.iter().rposition(|&it| it != 0) {
            let remains = place.start..place.start + last as u64 + 1;
            self.file.write_zeros(remains)?;
        }
        self.add_gap(place);
        Ok(())
    }

    fn make_room(&mut self, len: u64) -> io::Result<Range<u64>> {
        let is_roomy = self.gap_bytes >= self.len / 4;
        let gap = (self.gap_from(self.cursor, len))
            .or_else(|| is_roomy.then(|| self.gap_from(0, len))?);
        let start = match gap {
            Some(start) => start,
            None => (self.grow(len)).or_else(|error| self.gap_from(0, len).ok_or(error))?,
        };
        self.cursor = start + len;
        self.gaps.remove(start..self.cursor);
        self.gap_bytes -= len;
        Ok(start..self.cursor)
    }

    fn gap_from(&self, from: u64, len: u64) -> Option<u64> {
        let mut gaps = self.gaps.starting_from(from);
        Some(gaps.find(|it| it.end - it.start >= len)?.start)
    }

    /// Zeros come first, so that a full file system refuses those and never a record or its erasure.
    fn grow(&mut self, least: u64) -> io::Result<u64> {
        let start = self.len;
        let mut end = start + least.max(start / 8).max(LEAST_GROWTH_BYTES);
        if self.file.write_zeros(start..end).is_err() {
            // Its reservation may have this much left.
            end = start + least;
            self.file.write_zeros(start..end)?;
        }
        self.len = end;
        self.add_gap(start..end);
        Ok(start)
    }

    fn add_gap(&mut self, place: Range<u64>) {
        self.gap_bytes += place.end - place.start;
        self.gaps.insert(place);
    }
}
