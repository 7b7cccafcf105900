//! Which object to evict next.

use super::index::Slot;
use super::list::List;

/// An order of eviction. Every method takes constant time for each slot.
///
/// An object that is leased, hard-pinned, guarded or unfinished is withheld from the policy, so finding a victim
/// never means stepping over one.
pub(super) trait Policy: Send {
    /// One call stored, found or stored again these objects, in this order. In a KV cache each is
    /// useless without those before it.
    fn used(&mut self, batch: &[Slot], tier_of: &dyn Fn(Slot) -> Tier);

    /// The object may be evicted from now on.
    fn offer(&mut self, slot: Slot, tier: Tier);

    /// The object is held, or gone.
    fn withhold(&mut self, slot: Slot);

    /// The offered object to evict next, from the first tier that has any.
    fn victim(&mut self) -> Option<Slot>;
}

/// An object is evicted only when no earlier tier has one to offer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Plain,
    SoftPinned,
}

/// Evicts the object that has gone longest without a use or a hold.
#[derive(Default)]
pub(super) struct Lru {
    offered: List<2>,
}

impl Policy for Lru {
    fn used(&mut self, batch: &[Slot], tier_of: &dyn Fn(Slot) -> Tier) {
        for &slot in batch {
            if self.offered.remove(slot) {
                self.offer(slot, tier_of(slot));
            }
        }
    }

    fn offer(&mut self, slot: Slot, tier: Tier) {
        self.offered.push_back(tier as u32, slot);
    }

    fn withhold(&mut self, slot: Slot) {
        self.offered.remove(slot);
    }

    fn victim(&mut self) -> Option<Slot> {
        self.offered.front()
    }
}
