//! Saving the memory to the disk when no master is there to order it, as when a whole cluster stops.
//!
//! Each copy keeps its placement and only changes its tier. So the disk lists no key that the
//! manifest did not, and a master judges it like any donor that was away.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};

use store_protocol::limits::DISK_BLOCK_BYTES;
use store_protocol::{Commit, DiskOffer, Extent, Id, Pinning};
use tokio::time::{Duration, Instant};

use crate::core::PendingSpill;
use crate::disk::Disk;
use crate::memory::LentMemory;

/// The bytes that wait in the disk's buffer, and so are still written after the deadline.
const ROUND_BYTES: u64 = 64 << 20;

/// A round follows a flush, so it finds room in the buffer.
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct OfflineSpill {
    /// Pins first, and then in the order of their puts, so that heads come before tails.
    waiting: VecDeque<Commit>,
    /// The objects that are only in memory.
    unsaved: u64,
    /// The copies on disk that may give way, oldest first, and their bytes.
    victims: VecDeque<Victim>,
    victim_bytes: u64,
    copies_on_disk: u64,
    space: FreeList,
}

struct Victim {
    placement: Id,
    version: Id,
    extents: Vec<Extent>,
}

#[derive(Default)]
struct SpillRound {
    forgets: Vec<Id>,
    spills: Vec<PendingSpill>,
}

impl OfflineSpill {
    /// `copies` come oldest first. Unless it `may_evict`, it uses only the free space.
    pub(super) fn new(copies: impl Iterator<Item = Commit>, may_evict: bool) -> Self {
        let (mut waiting, mut victims, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        let (mut saved, mut copies_on_disk) = (HashSet::new(), 0);
        // Whole commits for all of a disk would take several times the manifest's memory.
        for copy in copies {
            if !copy.is_on_disk {
                waiting.push(copy);
                continue;
            }
            copies_on_disk += 1;
            saved.insert(copy.version);
            taken.extend_from_slice(&copy.extents);
            if may_evict && pin_of(&copy) == 0 {
                victims.push(Victim {
                    placement: copy.placement,
                    version: copy.version,
                    extents: copy.extents,
                });
            }
        }
        let hot = HashSet::<Id>::from_iter(waiting.iter().map(|it| it.version));
        victims.retain(|it| !hot.contains(&it.version));
        waiting.retain(|it| !saved.contains(&it.version));
        waiting.sort_by_key(|it| Reverse(pin_of(it)));
        let victim_extents = victims.iter().flat_map(|it| &it.extents);
        Self {
            unsaved: waiting.len() as u64,
            waiting: waiting.into(),
            victim_bytes: victim_extents.map(|it| it.len).sum(),
            victims: victims.into(),
            copies_on_disk,
            space: FreeList::around(taken),
        }
    }

    /// Goes at the disk's pace. Dropping this future keeps what has been saved.
    pub(super) async fn run(&mut self, disk: &Disk, memory: &mut LentMemory) {
        while !self.waiting.is_empty() {
            disk.flush().await;
            let offer = DiskOffer {
                bytes: disk.reserved_bytes(),
                ..disk.offer()
            };
            let SpillRound { forgets, spills } = self.next_round(offer);
            disk.forget(&forgets);
            let (ordered, deadline) = (spills.len(), Instant::now() + ROUND_TIMEOUT);
            let dropped = disk.spill(spills, memory, deadline).await;
            self.unsaved -= (ordered - dropped.len()) as u64;
        }
    }

    pub(super) fn unsaved(&self) -> u64 {
        self.unsaved
    }

    /// A disk that sizes itself raises its `offer` as it fills.
    fn next_round(&mut self, offer: DiskOffer) -> SpillRound {
        self.space.grow_to(offer.bytes);
        let (mut round, mut bytes) = (SpillRound::default(), 0);
        while let Some(mut copy) =
            (self.waiting).pop_front_if(|it| bytes == 0 || bytes + footprint(it) <= ROUND_BYTES)
        {
            let len = footprint(&copy);
            if self.make_room(len, offer, &mut round.forgets) {
                let from = std::mem::replace(&mut copy.extents, self.space.take(len));
                copy.is_on_disk = true;
                round.spills.push(PendingSpill { copy, from });
                self.copies_on_disk += 1;
                bytes += len;
            }
        }
        round
    }

    fn make_room(&mut self, bytes: u64, offer: DiskOffer, forgets: &mut Vec<Id>) -> bool {
        if bytes > self.space.free_bytes + self.victim_bytes {
            return false;
        }
        while self.space.free_bytes < bytes
            || offer.objects.is_some_and(|it| it <= self.copies_on_disk)
        {
            let Some(victim) = self.victims.pop_front() else {
                return false;
            };
            forgets.push(victim.placement);
            self.copies_on_disk -= 1;
            for extent in victim.extents {
                self.victim_bytes = self.victim_bytes.saturating_sub(extent.len);
                self.space.free(extent);
            }
        }
        true
    }
}

/// The free space of a disk.
#[derive(Default)]
struct FreeList {
    gaps: VecDeque<Extent>,
    free_bytes: u64,
    /// No copy lies past this.
    end: u64,
}

impl FreeList {
    fn around(mut taken: Vec<Extent>) -> Self {
        let mut space = Self::default();
        taken.sort_unstable_by_key(|it| it.addr);
        for extent in taken {
            space.grow_to(extent.addr);
            space.end = space.end.max(extent.addr.saturating_add(extent.len));
        }
        space
    }

    fn grow_to(&mut self, end: u64) {
        let (addr, len) = (self.end, end.saturating_sub(self.end));
        let len = len - len % DISK_BLOCK_BYTES;
        self.free(Extent { addr, len });
        self.end += len;
    }

    fn free(&mut self, extent: Extent) {
        self.gaps.extend((extent.len > 0).then_some(extent));
        self.free_bytes += extent.len;
    }

    fn take(&mut self, mut bytes: u64) -> Vec<Extent> {
        let mut extents = Vec::new();
        while bytes > 0
            && let Some(gap) = self.gaps.front_mut()
        {
            let (addr, len) = (gap.addr, gap.len.min(bytes));
            extents.push(Extent { addr, len });
            (gap.addr, gap.len) = (addr + len, gap.len - len);
            self.gaps.pop_front_if(|it| it.len == 0);
            self.free_bytes -= len;
            bytes -= len;
        }
        extents
    }
}

fn footprint(copy: &Commit) -> u64 {
    copy.len.next_multiple_of(DISK_BLOCK_BYTES)
}

fn pin_of(copy: &Commit) -> u8 {
    match copy.pin_and_group.as_ref().map(|it| it.pinning()) {
        Some(Pinning::Hard) => 2,
        Some(Pinning::Soft) => 1,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::PinAndGroup;

    use super::*;

    const BLOCK: u64 = DISK_BLOCK_BYTES;

    fn blocks(first: u64, count: u64) -> Extent {
        Extent {
            addr: first * BLOCK,
            len: count * BLOCK,
        }
    }

    fn copy(serial: u64, len: u64, block_on_disk: Option<u64>) -> Commit {
        let id = Id { epoch: 1, serial };
        Commit {
            placement: id,
            version: id,
            len,
            extents: Vec::from_iter(block_on_disk.map(|it| blocks(it, 1))),
            is_on_disk: block_on_disk.is_some(),
            ..Commit::default()
        }
    }

    fn pinned(copy: Commit) -> Commit {
        let mut pin_and_group = PinAndGroup::default();
        pin_and_group.set_pinning(Pinning::Hard);
        let pin_and_group = Some(pin_and_group.into());
        Commit {
            pin_and_group,
            ..copy
        }
    }

    fn next(
        offline: &mut OfflineSpill,
        bytes: u64,
        objects: Option<u64>,
    ) -> (Vec<u64>, Vec<(u64, Vec<Extent>)>) {
        let SpillRound { forgets, spills } = offline.next_round(DiskOffer { bytes, objects });
        let spills = spills
            .into_iter()
            .map(|it| (it.copy.placement.serial, it.copy.extents));
        (
            forgets.iter().map(|it| it.serial).collect(),
            spills.collect(),
        )
    }

    #[test]
    fn a_full_disk_keeps_pins_and_what_was_in_memory_and_gives_up_its_oldest() {
        let mut copies = [
            pinned(copy(1, BLOCK, Some(0))),
            copy(2, BLOCK, Some(2)),
            copy(3, BLOCK, Some(1)),
            copy(4, BLOCK, Some(3)),
            copy(5, 9 * BLOCK, None),
            copy(6, BLOCK + 1, None),
            copy(7, BLOCK, None),
            pinned(copy(8, 1, None)),
            copy(9, 1, None),
        ];
        copies[6].version = copies[1].version;

        let round = |may_evict, bytes, objects| {
            let mut offline = OfflineSpill::new(copies.iter().cloned(), may_evict);
            next(&mut offline, bytes, objects)
        };
        let pin = (8, vec![blocks(4, 1)]);
        let split = (6, vec![blocks(1, 1), blocks(3, 1)]);
        let (small, large) = (5 * BLOCK + 1, 99 * BLOCK);
        assert_eq!(
            round(true, small, None),
            (vec![3, 4], vec![pin.clone(), split])
        );
        assert_eq!(round(true, large, Some(3)), (vec![3, 4], vec![pin.clone()]));
        assert_eq!(round(false, small, None), (vec![], vec![pin]));
        assert_eq!(round(false, large, Some(3)), (vec![], vec![]));
    }

    #[test]
    fn a_disk_that_grows_takes_a_round_at_a_time_and_gives_up_nothing() {
        let big = |serial| copy(serial, ROUND_BYTES, None);
        let mut offline =
            OfflineSpill::new([copy(1, BLOCK, Some(0)), big(2), big(3)].into_iter(), true);
        for nth in 0..2 {
            let (count, bytes) = (ROUND_BYTES / BLOCK, BLOCK + (nth + 1) * ROUND_BYTES);
            let spill = (2 + nth, vec![blocks(1 + nth * count, count)]);
            assert_eq!(next(&mut offline, bytes, None), (vec![], vec![spill]));
        }
    }
}
