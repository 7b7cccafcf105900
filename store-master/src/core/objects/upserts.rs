//! Upserts that need the space of the value that they replace, and the readers of that value.
//!
//! Readers that overlap would keep it guarded for good. So new ones wait for the new value, and
//! the guards that there are end on time, whether or not they are renewed.

use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use store_protocol::{Id, Status};

use super::index::{Index, Item, Phase};
use crate::Config;
use crate::core::ids::Slot;

/// An upsert is dropped this many ticks after it was last tried. So that is how long readers wait
/// for a writer that has stalled or given up.
const MAX_IDLE_TICKS: u8 = 4;

pub(crate) struct InPlaceUpserts {
    /// By the hash of the key.
    by_key: HashMap<u64, InPlaceUpsert>,
    /// How long an upsert waits for room beside the old value.
    room_timeout: Duration,
    guard: Duration,
}

struct InPlaceUpsert {
    phase: UpsertPhase,
    since: Duration,
    idle_ticks: u8,
    /// The old value, and in the last phase the new one.
    slot: Slot,
    version: Id,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UpsertPhase {
    /// Room may yet come beside the old value.
    Waiting,
    /// The old value gets no new guards.
    Draining,
    /// The new value has taken its space.
    Writing,
}

impl InPlaceUpserts {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            by_key: HashMap::new(),
            room_timeout: config.tick(),
            guard: config.guard,
        }
    }

    /// An upsert has again found no room beside `old`. Says whether it has waited long enough.
    pub(crate) fn is_overdue(&mut self, index: &Index, old: Slot, now: Duration) -> bool {
        let upsert = self.by_key.get(&index.hash_of(old));
        if upsert.is_some_and(|it| it.phase == UpsertPhase::Draining && it.is_about(index, old)) {
            return true;
        }
        self.enter(index, old, UpsertPhase::Waiting, now) + self.room_timeout <= now
    }

    /// Puts the upsert of the key of `slot` into `phase`, and says since when it has been there.
    pub(crate) fn enter(
        &mut self,
        index: &Index,
        slot: Slot,
        phase: UpsertPhase,
        now: Duration,
    ) -> Duration {
        let hash = index.hash_of(slot);
        let earlier = self.by_key.get(&hash);
        let earlier = earlier.filter(|it| it.phase == phase && it.is_about(index, slot));
        let since = earlier.map_or(now, |it| it.since);
        let upsert = InPlaceUpsert {
            phase,
            since,
            idle_ticks: 0,
            slot,
            version: index[slot].version,
        };
        self.by_key.insert(hash, upsert);
        since
    }

    /// The key of `slot` has found room beside its old value.
    pub(crate) fn end(&mut self, index: &Index, slot: Slot) {
        if !self.by_key.is_empty() {
            self.by_key.remove(&index.hash_of(slot));
        }
    }

    /// Whether an upsert waits for the readers of the object in `slot`.
    pub(crate) fn awaits(&self, index: &Index, slot: Slot) -> bool {
        !self.by_key.is_empty() && self.by_key.contains_key(&index.hash_of(slot))
    }

    /// Has a lookup ask again for the keys that are being replaced in place.
    pub(crate) fn defer(&self, index: &Index, items: &mut [Item], hashes: &[u64]) {
        if self.by_key.is_empty() {
            return;
        }
        for (item, hash) in items.iter_mut().zip(hashes) {
            let defers = |it: &InPlaceUpsert| match (it.phase, *item) {
                (UpsertPhase::Draining, Ok(slot)) => it.is_about(index, slot),
                (UpsertPhase::Writing, Err(Status::NotFound)) => {
                    it.has_object_in(index, Phase::Writing)
                }
                _ => false,
            };
            if self.by_key.get(hash).is_some_and(defers) {
                *item = Err(Status::Loading);
            }
        }
    }

    /// Gives the values whose every guard has run its length. No reader trusts a renewal, but checks
    /// a late read by a second lookup, so those guards may be broken.
    pub(crate) fn tick(&mut self, index: &Index, now: Duration) -> HashSet<Slot> {
        self.by_key.retain(|_, upsert| {
            upsert.idle_ticks += 1;
            upsert.idle_ticks <= MAX_IDLE_TICKS
        });
        let drained = self.by_key.values().filter(|it| {
            it.phase == UpsertPhase::Draining
                && it.since + self.guard <= now
                && it.has_object_in(index, Phase::Live)
        });
        drained.map(|it| it.slot).collect()
    }
}

impl InPlaceUpsert {
    fn is_about(&self, index: &Index, slot: Slot) -> bool {
        (self.slot, self.version) == (slot, index[slot].version)
    }

    fn has_object_in(&self, index: &Index, phase: Phase) -> bool {
        index.contains(self.slot)
            && self.is_about(index, self.slot)
            && index[self.slot].phase == phase
    }
}
