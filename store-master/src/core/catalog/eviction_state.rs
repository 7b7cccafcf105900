//! What may become of an object's memory, and the accounts and queues that follow from that.

use smallvec::SmallVec;

use super::Catalog;
use crate::core::ids::Slot;
use crate::core::objects::{Object, Phase, Pin, Replicas};
use crate::core::space::footprint;

/// What a put that needs room can expect of an object's space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EvictionState {
    Evictable {
        is_soft_pinned: bool,
    },
    /// Leased or pinned, and so not worth waiting for.
    Kept {
        is_movable: bool,
    },
    /// Held for a moment, by a writer or by readers.
    Busy,
    /// It has no memory.
    OnDisk,
}

impl Catalog {
    pub(crate) fn eviction_state(&self, slot: Slot) -> EvictionState {
        EvictionState::of(&self.index[slot], self.evict_soft_pinned)
    }

    /// Every change to the copies of an object goes through here.
    pub(crate) fn edit_replicas(&mut self, slot: Slot, edit: impl FnOnce(&mut Replicas)) {
        let holders =
            |it: &Object| SmallVec::<[_; 4]>::from_iter(it.memory_replicas().map(|it| it.donor));
        let (before, held_by) = (self.eviction_state(slot), holders(&self.index[slot]));
        self.recount(slot, before, EvictionState::Busy);
        let account = &mut self.tenants[self.index.tenant_of(slot)];
        let object = &mut self.index[slot];
        account.charged_bytes -= object.charge();
        edit(&mut object.replicas);
        account.charged_bytes += object.charge();
        self.feed.touch(slot);
        let after = self.eviction_state(slot);
        self.recount(slot, EvictionState::Busy, after);
        // A spill leaves it its place in the order of eviction.
        if before != after || held_by != holders(&self.index[slot]) {
            self.relist(slot, before, after);
        }
    }

    /// Gives an object that can be evicted the place in its donors' orders that its mark calls for.
    pub(super) fn requeue(&mut self, slot: Slot) {
        let eviction_state = self.eviction_state(slot);
        self.relist(slot, eviction_state, eviction_state);
    }

    /// Every change that can alter an object's [`EvictionState`] goes through here.
    pub(super) fn update(&mut self, slot: Slot, change: impl FnOnce(&mut Object)) {
        let object = &mut self.index[slot];
        let before = EvictionState::of(object, self.evict_soft_pinned);
        change(object);
        let after = EvictionState::of(object, self.evict_soft_pinned);
        if before != after {
            self.recount(slot, before, after);
            self.relist(slot, before, after);
        }
    }

    fn relist(&mut self, slot: Slot, before: EvictionState, after: EvictionState) {
        match before {
            EvictionState::Evictable { .. } => self.policy.withhold(slot),
            EvictionState::OnDisk => self.only_on_disk -= 1,
            EvictionState::Kept { .. } | EvictionState::Busy => {}
        }
        match after {
            EvictionState::Evictable { is_soft_pinned } => {
                let object = &self.index[slot];
                let donors = object.memory_replicas().map(|it| it.donor.position());
                self.policy.offer(
                    slot,
                    is_soft_pinned,
                    donors,
                    self.index.tenant_of(slot).position(),
                );
            }
            EvictionState::OnDisk => self.only_on_disk += 1,
            EvictionState::Kept { .. } | EvictionState::Busy => {}
        }
    }

    /// Moves an object's memory from one of its donors' and its tenant's accounts to another.
    fn recount(&mut self, slot: Slot, before: EvictionState, after: EvictionState) {
        let object = &self.index[slot];
        let bytes = footprint(object.len);
        let for_readers = |is_movable: bool| match is_movable || object.pin == Pin::Hard {
            true => 0,
            false => bytes,
        };
        for replica in object.memory_replicas() {
            let donor = &mut self.donors[replica.donor];
            let account = &mut self.tenants[self.index.tenant_of(slot)];
            if !self.evict_from_memory && object.disk_replicas().any(|it| it.donor == replica.donor)
            {
                match after {
                    EvictionState::Evictable { .. } | EvictionState::Kept { is_movable: true } => {
                        donor.also_on_disk.push_back(slot)
                    }
                    _ => _ = donor.also_on_disk.remove(slot),
                }
            }
            match before {
                EvictionState::Evictable { is_soft_pinned } => {
                    donor.evictable_bytes -= bytes;
                    donor.soft_pinned_bytes -= bytes * u64::from(is_soft_pinned);
                    account.evictable_bytes -= object.len;
                }
                EvictionState::Kept { is_movable } => {
                    donor.kept_bytes -= bytes;
                    account.kept_bytes -= object.len;
                    donor.kept_for_readers_bytes -= for_readers(is_movable);
                    if is_movable && self.has_disks {
                        donor.spill_candidates.remove(slot);
                    }
                }
                EvictionState::Busy | EvictionState::OnDisk => {}
            }
            match after {
                EvictionState::Evictable { is_soft_pinned } => {
                    donor.evictable_bytes += bytes;
                    donor.soft_pinned_bytes += bytes * u64::from(is_soft_pinned);
                    account.evictable_bytes += object.len;
                }
                EvictionState::Kept { is_movable } => {
                    donor.kept_bytes += bytes;
                    account.kept_bytes += object.len;
                    donor.kept_for_readers_bytes += for_readers(is_movable);
                    if is_movable && self.has_disks {
                        donor.spill_candidates.insert(slot);
                    }
                }
                EvictionState::Busy | EvictionState::OnDisk => {}
            }
        }
    }
}

impl EvictionState {
    fn of(object: &Object, evict_soft_pinned: bool) -> Self {
        let kept = Self::Kept {
            is_movable: object.guards == 0 && object.pin != Pin::Hard,
        };
        match object.pin {
            _ if object.phase != Phase::Live => Self::Busy,
            _ if object.memory_replicas().next().is_none() => Self::OnDisk,
            _ if object.leased_until.is_some() => kept,
            Pin::Hard => kept,
            Pin::Soft if !evict_soft_pinned => kept,
            _ if object.guards > 0 => Self::Busy,
            Pin::Soft => Self::Evictable {
                is_soft_pinned: true,
            },
            Pin::None => Self::Evictable {
                is_soft_pinned: false,
            },
        }
    }
}
