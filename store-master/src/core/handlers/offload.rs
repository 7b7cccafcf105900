//! Moving objects from a donor that has no disk to the disk of another.
//!
//! Where objects leave memory only for a disk, such a donor would keep its first ones for good. So
//! for what a put spills, as much that is worth less moves away from one. A move is a fetch into
//! the other's memory, and a spill from there. No put waits for it: later ones find the room.

use crate::core::Core;
use crate::core::ids::{DonorId, Slot};
use crate::core::inflight::Purpose;
use crate::core::objects::{Item, Phase};
use crate::core::policy::Worth;
use crate::core::space::footprint;

impl Core {
    /// Follows a put that reserved `items`.
    pub(super) fn offload_for(&mut self, items: &[Item]) {
        let catalog = &mut self.catalog;
        if catalog.evict_from_memory || !catalog.has_disks {
            return;
        }
        let reserved = items.iter().flatten().map(|&slot| &catalog.index[slot]);
        let mut bytes: u64 = reserved.map(|it| footprint(it.len)).sum();
        let is_full = |id: &_| !catalog.has_room(*id, bytes);
        let Some(full) = catalog.donors_of(items).pop().filter(is_full) else {
            return;
        };
        let has_disk = catalog.donors[full].disk.capacity() > 0;
        let bar = catalog.price_on(full).unwrap_or(Worth::INFINITY);
        let diskless = catalog
            .donors
            .matching(|it| has_disk && it.is_readable() && it.disk.capacity() == 0);
        let Some(donor) = catalog.cheapest(diskless) else {
            return;
        };
        while bytes > 0
            && self.fetches.has_room()
            && let Some((victim, worth)) = self.catalog.policy.victim_on(donor.position())
            && worth <= bar
        {
            bytes = bytes.saturating_sub(footprint(self.catalog.index[victim].len));
            if self.start_fetch(victim, Purpose::Offload).is_err() {
                return;
            }
        }
    }

    /// Ends a move whose new copy is listed, and lets go of its object. If a reader has the old
    /// copy, that stays until it is a victim again.
    pub(super) fn end_offload(&mut self, slot: Slot, origin: DonorId) {
        let catalog = &mut self.catalog;
        let object = &catalog.index[slot];
        let has_origin = object.is_in_memory_of(origin);
        let is_free = object.phase == Phase::Live && object.guards == 1 && has_origin;
        catalog.unguard(slot);
        if is_free && catalog.is_spare(slot, origin) {
            catalog.drop_spare(slot, origin);
            catalog.move_to_disk(self.now, slot);
        }
    }
}
