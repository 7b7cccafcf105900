//! Which object to evict next: the one that promises the fewest hits for the room it takes.
//!
//! Objects fall into a few [classes](Class), each a queue in the order of last use. The policy
//! learns at what ages each class is used again, from hits and from puts of keys that it evicted,
//! and so needs no setting for the size of the store or the kind of load. Time is counted in stored
//! objects. Every method takes constant time for each slot.
//!
//! An object that is leased, hard-pinned, guarded or unfinished is withheld from the policy, so
//! finding a victim never means stepping over one.

mod ghosts;
mod odds;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use self::ghosts::Ghosts;
use self::odds::Odds;
use super::index::Slot;
use super::list::List;

const CLASSES: usize = 8;
/// The queue after those of the classes.
const SOFT_PINNED: u32 = CLASSES as u32;

/// An object is evicted only when no earlier tier has one to offer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Tier {
    #[default]
    Plain,
    SoftPinned,
}

#[derive(Default)]
pub(super) struct Policy {
    /// By slot.
    marks: Vec<Mark>,
    offered: List<{ SOFT_PINNED + 1 }>,
    ghosts: Ghosts,
    odds: Odds,
    /// It wraps, so only differences mean anything.
    clock: u32,
    population: usize,
    stored_since_review: usize,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    class: Class,
    tier: Tier,
    used_at: u32,
}

/// What is known of an object that bears on whether it will be used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Class {
    /// Its put is unfinished, or was to an earlier master.
    #[default]
    Unknown,
    /// The end of a prompt is the likeliest part to differ next time.
    LastOfPut,
    ShortPut,
    MediumPut,
    LongPut,
    UsedOnce,
    UsedTwice,
    UsedOften,
}

impl Policy {
    /// The slot has a new object.
    pub(super) fn reset(&mut self, slot: Slot) {
        let used_at = self.clock;
        *self.mark(slot) = Mark {
            used_at,
            ..Mark::default()
        };
    }

    /// One put stored these objects, in this order, which leaves the store with `population`.
    pub(super) fn stored<'a>(
        &mut self,
        batch: impl DoubleEndedIterator<Item = (Slot, &'a [u8])> + ExactSizeIterator,
        population: usize,
    ) {
        let count = batch.len();
        self.clock = self.clock.wrapping_add(count as u32);
        self.population = population;
        for (from_end, (slot, key)) in batch.rev().enumerate() {
            let class = match self.ghosts.take(key) {
                Some((class, used_at)) => self.promote(class, used_at),
                None => Class::of_new(count, from_end),
            };
            self.enter(slot, class);
            self.requeue(slot);
        }

        self.stored_since_review += count;
        if self.stored_since_review >= (population / 16).max(64) {
            let horizon = population + Ghosts::room_for(population);
            let passed = std::mem::take(&mut self.stored_since_review);
            self.odds.review(passed as f64 / horizon as f64);
        }
    }

    /// One call found these objects, in this order. In a KV cache each is useless without those
    /// before it, so they queue for eviction back to front.
    pub(super) fn used(&mut self, batch: &[Slot]) {
        for &slot in batch.iter().rev() {
            let Mark { class, used_at, .. } = *self.mark(slot);
            // An exists and its get, or the gets of a model's ranks, are one use.
            if !self.is_recent(used_at) {
                let class = self.promote(class, used_at);
                self.enter(slot, class);
            }
            self.requeue(slot);
        }
    }

    /// The object may be evicted from now on.
    pub(super) fn offer(&mut self, slot: Slot, tier: Tier) {
        let mark = self.mark(slot);
        mark.tier = tier;
        let queue = mark.queue();
        self.offered.push_back(queue, slot);
    }

    /// The object is held, or gone.
    pub(super) fn withhold(&mut self, slot: Slot) {
        self.offered.remove(slot);
    }

    /// The offered object to evict next.
    pub(super) fn victim(&self) -> Option<Slot> {
        let oldest = (0..SOFT_PINNED).filter_map(|class| self.offered.first_of(class));
        let worth = |slot: &Slot| {
            let Mark { class, used_at, .. } = self.marks[slot.0 as usize];
            let age = self.age(used_at);
            // A put's own reader must find it, however poor the odds.
            let rank = match self.is_recent(used_at) {
                true => u32::MAX,
                false => self.odds.rank(class, age),
            };
            (rank, Reverse(age))
        };
        (oldest.min_by_key(worth)).or_else(|| self.offered.first_of(SOFT_PINNED))
    }

    /// The object with this key is being evicted.
    pub(super) fn evicted(&mut self, slot: Slot, key: &[u8]) {
        let Mark { class, used_at, .. } = *self.mark(slot);
        self.ghosts.fit(self.population);
        self.ghosts.insert(key, class, used_at);
    }

    /// Notes a reuse, and gives the class that follows from it.
    fn promote(&mut self, class: Class, used_at: u32) -> Class {
        if class != Class::Unknown {
            self.odds.note_reuse(class, self.age(used_at));
        }
        match class {
            Class::UsedOnce => Class::UsedTwice,
            Class::UsedTwice | Class::UsedOften => Class::UsedOften,
            _ => Class::UsedOnce,
        }
    }

    fn enter(&mut self, slot: Slot, class: Class) {
        self.odds.note_entry(class);
        let now = self.clock;
        let mark = self.mark(slot);
        (mark.class, mark.used_at) = (class, now);
    }

    fn requeue(&mut self, slot: Slot) {
        if self.offered.remove(slot) {
            let queue = self.mark(slot).queue();
            self.offered.push_back(queue, slot);
        }
    }

    fn age(&self, used_at: u32) -> u32 {
        self.clock.wrapping_sub(used_at)
    }

    fn is_recent(&self, used_at: u32) -> bool {
        self.age(used_at) as usize <= self.population / 16
    }

    fn mark(&mut self, slot: Slot) -> &mut Mark {
        let at = slot.0 as usize;
        if at >= self.marks.len() {
            self.marks.resize(at + 1, Mark::default());
        }
        &mut self.marks[at]
    }
}

impl Mark {
    fn queue(self) -> u32 {
        match self.tier {
            Tier::Plain => self.class as u32,
            Tier::SoftPinned => SOFT_PINNED,
        }
    }
}

impl Class {
    const ALL: [Self; CLASSES] = [
        Self::Unknown,
        Self::LastOfPut,
        Self::ShortPut,
        Self::MediumPut,
        Self::LongPut,
        Self::UsedOnce,
        Self::UsedTwice,
        Self::UsedOften,
    ];

    fn of_new(stored: usize, from_end: usize) -> Self {
        match (stored, from_end) {
            (_, 0) => Self::LastOfPut,
            (..=4, _) => Self::ShortPut,
            (..=16, _) => Self::MediumPut,
            _ => Self::LongPut,
        }
    }
}
