//! Which object to evict next.

use super::index::Slot;
use super::list::List;

/// An order of eviction. Every method takes constant time for each slot.
///
/// An object that is leased, guarded or unfinished is withheld from the policy, so finding a victim
/// never means stepping over one.
pub(super) trait Policy: Send {
    /// One call stored, found or stored again these objects, in this order. In a KV cache each is
    /// useless without those before it.
    fn used(&mut self, batch: &[Slot]);

    /// The object may be evicted from now on.
    fn offer(&mut self, slot: Slot);

    /// The object is held, or gone.
    fn withhold(&mut self, slot: Slot);

    /// The offered object to evict next.
    fn victim(&mut self) -> Option<Slot>;
}

/// Evicts the object that has gone longest without a use or a hold.
#[derive(Default)]
pub(super) struct Lru {
    offered: List,
}

impl Policy for Lru {
    fn used(&mut self, batch: &[Slot]) {
        for &slot in batch {
            if self.offered.remove(slot) {
                self.offered.push_back(slot);
            }
        }
    }

    fn offer(&mut self, slot: Slot) {
        self.offered.push_back(slot);
    }

    fn withhold(&mut self, slot: Slot) {
        self.offered.remove(slot);
    }

    fn victim(&mut self) -> Option<Slot> {
        self.offered.front()
    }
}
