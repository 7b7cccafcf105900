//! One donor's seals: which are taken, and what the donor has yet to hear of them.
//!
//! A seal goes from prepared through confirmed, unless its put fails, to cleared. It is given out
//! again only when the donor has acknowledged that, so no put can find it set by another.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use slab::Slab;
use store_protocol::{Extent, Id, Orders};

/// About the most bytes of prepared puts that a donor keeps, and may have to pass to its successor.
const MAX_PREPARED_BYTES: usize = 8 << 20;

/// Stands for the sequence number of orders that have yet to be given.
const UNSENT: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Seals {
    /// Where they lie in the donor's memory.
    table: Extent,
    /// By their position there.
    taken: Slab<Seal>,
    prepared_bytes: usize,
    /// What is unacknowledged, in order. The last steps wait for some orders to travel with.
    steps: VecDeque<(u64, Step, u32)>,
}

struct Seal {
    /// The sequence number of the orders that prepare its put.
    prepared_in: u64,
    bytes: usize,
    /// The put's copies lie in this range, until its writer says that the seal has landed.
    unsealed: Option<RangeInclusive<Id>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Confirm,
    Clear,
}

impl Seals {
    /// The seal that a put of about `bytes` would take, if there is room for it.
    pub(crate) fn next(&self, bytes: usize) -> Option<u32> {
        let seal = u32::try_from(self.taken.vacant_key()).ok()?;
        let fits = self.prepared_bytes + bytes <= MAX_PREPARED_BYTES;
        (fits && u64::from(seal) < self.table.len).then_some(seal)
    }

    pub(super) fn take(&mut self, prepared_in: u64, bytes: usize, copies: RangeInclusive<Id>) {
        self.prepared_bytes += bytes;
        self.taken.insert(Seal {
            prepared_in,
            bytes,
            unsealed: Some(copies),
        });
    }

    pub(crate) fn address_of(&self, seal: u32) -> u64 {
        self.table.addr + u64::from(seal)
    }

    pub(super) fn prepared_in(&self, seal: u32) -> u64 {
        self.taken[seal as usize].prepared_in
    }

    /// Has the donor list the put's copies, with its next orders.
    pub(crate) fn confirm(&mut self, seal: u32) {
        self.steps.push_back((UNSENT, Step::Confirm, seal));
    }

    /// Frees a seal with the donor's next orders. No writer may be able to reach it after those.
    pub(crate) fn clear(&mut self, seal: u32) {
        self.steps.push_back((UNSENT, Step::Clear, seal));
    }

    /// Frees a seal that has landed.
    pub(crate) fn clear_landed(&mut self, seal: u32) {
        self.taken[seal as usize].unsealed = None;
        self.clear(seal);
    }

    /// Whether this published copy might not outlive the master.
    pub(crate) fn is_in_doubt(&self, copy: Id) -> bool {
        let confirms = self.steps.iter().filter(|it| it.1 == Step::Confirm);
        let mut unsealed = confirms.flat_map(|it| &self.taken[it.2 as usize].unsealed);
        unsealed.any(|it| it.contains(&copy))
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.steps.back().is_some_and(|it| it.0 == UNSENT)
    }

    /// Adds the steps that wait to `orders`.
    pub(super) fn send_with(&mut self, orders: &mut Orders) {
        let unsent = self.steps.iter_mut().rev().take_while(|it| it.0 == UNSENT);
        for (sequence, step, seal) in unsent {
            *sequence = orders.sequence;
            match step {
                Step::Confirm => orders.confirms.push(*seal),
                Step::Clear => orders.clears.push(*seal),
            }
        }
    }

    pub(super) fn acknowledge(&mut self, sequence: u64) {
        while let Some((_, step, seal)) = self.steps.pop_front_if(|it| it.0 <= sequence) {
            if step == Step::Clear {
                self.prepared_bytes -= self.taken.remove(seal as usize).bytes;
            }
        }
    }

    /// Starts on a new connection, whose first orders settle every put. Those must confirm the
    /// published ones again, whose seals may never have landed.
    pub(super) fn restart(&mut self, table: Extent) {
        let confirms = self.steps.drain(..).filter(|it| it.1 == Step::Confirm);
        let mut published: Vec<_> = confirms.map(|it| it.2).collect();
        published.sort_unstable();
        (self.taken).retain(|seal, _| published.binary_search(&(seal as u32)).is_ok());
        self.prepared_bytes = self.taken.iter().map(|(_, it)| it.bytes).sum();
        self.table = table;
        for seal in published {
            self.confirm(seal);
            self.clear(seal);
        }
    }
}
