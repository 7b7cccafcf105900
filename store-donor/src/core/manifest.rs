//! The copies that a donor holds, from which a master rebuilds its index.

mod export;

use std::time::Duration;

use store_protocol::{Commit, Extent, Id, ManifestPage, Pinning, micros};

use crate::packed::PackedMap;

/// A page ends after this many copies or about this many bytes, so that it holds up no master.
const PAGE_COPIES: usize = 2048;
const PAGE_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Manifest {
    /// Here a soft pin's time is its end on the donor's clock.
    copies: PackedMap<Commit>,
    bytes: u64,
    export: Option<export::ExportCursor>,
}

/// How much a donor holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DonorUsage {
    /// Copies of objects, in memory and on disk.
    pub copies: usize,
    /// The sum of their lengths.
    pub bytes: u64,
}

impl Manifest {
    pub(crate) fn commit(&mut self, mut copy: Commit, now: Duration) {
        if let Some(left) = soft_pin_of(&mut copy) {
            *left = left.saturating_add(micros(now));
        }
        self.note_change(copy.placement);
        self.bytes = self.bytes.wrapping_add(copy.len);
        if let Some(earlier) = self.copies.insert(copy.placement, &copy) {
            self.bytes = self.bytes.wrapping_sub(earlier.len);
        }
    }

    pub(crate) fn forget(&mut self, placement: Id) -> Option<Commit> {
        let copy = self.copies.remove(placement)?;
        self.note_change(placement);
        self.bytes = self.bytes.wrapping_sub(copy.len);
        Some(copy)
    }

    pub(crate) fn get(&self, placement: Id) -> Option<Commit> {
        self.copies.get(placement)
    }

    pub(crate) fn copies(&self) -> impl Iterator<Item = Commit> {
        self.copies.iter().map(|(_, copy)| copy)
    }

    /// The copies that follow `last`, or the first ones.
    pub(crate) fn page_after(&self, last: Option<Id>, now: Duration) -> ManifestPage {
        let (mut page, mut bytes) = (ManifestPage::default(), 0);
        for (_, copy) in self.copies.iter_after(last) {
            if page.copies.len() == PAGE_COPIES || bytes >= PAGE_BYTES {
                return page;
            }
            bytes += add_to(&mut page, copy, now);
        }
        page.is_last = true;
        page
    }

    pub(crate) fn usage(&self) -> DonorUsage {
        DonorUsage {
            copies: self.copies.len(),
            bytes: self.bytes,
        }
    }
}

impl FromIterator<Commit> for Manifest {
    fn from_iter<I: IntoIterator<Item = Commit>>(copies: I) -> Self {
        let mut manifest = Self::default();
        (copies.into_iter()).for_each(|copy| manifest.commit(copy, Duration::ZERO));
        manifest
    }
}

/// Returns about how many bytes the page has grown by.
fn add_to(page: &mut ManifestPage, mut copy: Commit, now: Duration) -> usize {
    if let Some(end) = soft_pin_of(&mut copy) {
        *end = end.saturating_sub(micros(now));
    }
    let bytes = copy.name_bytes() + copy.extents.len() * size_of::<Extent>();
    page.copies.push(copy);
    bytes
}

fn soft_pin_of(copy: &mut Commit) -> Option<&mut u64> {
    let pin_and_group = copy.pin_and_group.as_mut()?;
    (pin_and_group.pinning() == Pinning::Soft).then_some(&mut pin_and_group.soft_pin_micros)
}

#[cfg(test)]
mod tests {
    use store_protocol::PinAndGroup;

    use super::*;

    fn copy(serial: u64) -> Commit {
        Commit {
            placement: Id { epoch: 1, serial },
            ..Commit::default()
        }
    }

    #[test]
    fn pages_list_each_copy_once_while_others_are_forgotten() {
        let mut manifest: Manifest = (0..5000).map(copy).collect();
        let mut listed = Vec::new();
        loop {
            let page = manifest.page_after(listed.last().copied(), Duration::ZERO);
            listed.extend(page.copies.iter().map(|it| it.placement));
            manifest.forget(*listed.last().unwrap());
            if page.is_last {
                break;
            }
        }
        assert!(listed.iter().map(|it| it.serial).eq(0..5000));
    }

    #[test]
    fn a_soft_pin_is_reported_with_what_is_left_of_it() {
        let pin_and_group = PinAndGroup {
            pinning: Pinning::Soft.into(),
            soft_pin_micros: 10_000_000,
            group: Vec::new(),
        };
        let pinned = Commit {
            pin_and_group: Some(pin_and_group.into()),
            ..copy(1)
        };
        let mut manifest = Manifest::default();
        manifest.commit(pinned, Duration::from_secs(100));
        let left_at = |secs| {
            let page = manifest.page_after(None, Duration::from_secs(secs));
            let pin = page.copies[0].pin_and_group.as_ref().unwrap();
            pin.soft_pin_micros
        };
        assert_eq!([left_at(104), left_at(111)], [6_000_000, 0]);
    }
}
