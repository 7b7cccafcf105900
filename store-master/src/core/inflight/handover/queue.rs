//! The order in which a leaver's objects are saved.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound;

use crate::core::catalog::Catalog;
use crate::core::ids::Slot;
use crate::core::objects::Pin;

/// It keeps what it has passed, since a receiver may fail or leave too.
pub(crate) struct HandoverQueue {
    entries: BTreeSet<Priority>,
    next: Option<Priority>,
    /// The policy's time at which all are scored, so that the blocks of a prompt stay equal.
    clock: u64,
}

/// An object's place in the queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Priority {
    pub(super) run: PromptRun,
    /// A block is of use only with all before it.
    depth: u16,
    pub(crate) slot: Slot,
}

/// What the blocks have in common that one request used last. They are taken for one prompt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PromptRun {
    pin: Reverse<Pin>,
    /// Positive floats are in the order of their bits.
    worth: Reverse<u64>,
    used_at: u64,
}

impl HandoverQueue {
    pub(crate) fn new(clock: u64) -> Self {
        Self {
            entries: BTreeSet::new(),
            next: None,
            clock,
        }
    }

    pub(crate) fn insert(&mut self, catalog: &Catalog, slot: Slot) {
        let pin = catalog.index[slot].pin;
        let score = catalog.policy.score(slot, self.clock, pin == Pin::Soft);
        let priority = Priority {
            run: PromptRun {
                pin: Reverse(pin),
                worth: Reverse(score.worth.to_bits()),
                used_at: score.used_at,
            },
            depth: score.depth,
            slot,
        };
        self.entries.insert(priority);
        self.rewind_to(priority);
    }

    pub(crate) fn peek(&self) -> Option<Priority> {
        self.next
    }

    pub(crate) fn pass(&mut self, priority: Priority) {
        let rest = (Bound::Excluded(priority), Bound::Unbounded);
        self.next = self.entries.range(rest).next().copied();
    }

    pub(crate) fn rewind_to(&mut self, priority: Priority) {
        self.next = Some(self.next.map_or(priority, |next| next.min(priority)));
    }

    pub(crate) fn rewind(&mut self) {
        self.next = self.entries.first().copied();
    }

    /// The objects from `priority` to the end of its run.
    pub(super) fn rest_of_run(&self, priority: Priority) -> impl Iterator<Item = Slot> {
        let rest = self.entries.range(priority..);
        rest.take_while(move |it| it.run == priority.run)
            .map(|it| it.slot)
    }
}
