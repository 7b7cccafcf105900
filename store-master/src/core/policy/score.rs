//! What the policy knows of an object's use, and what that makes the object worth.

use store_protocol::Miss;

use super::ghosts::Ghost;
use super::hit_density::HitDensity;
use super::rhythm::Rhythm;
use crate::core::ids::Slot;
use crate::core::tables::Paged;

/// Hits for each tick of the clock. Always above zero.
pub(crate) type Worth = f64;

/// An object's worth is also this much over its age, so that of two with equal odds the older goes.
const RECENCY: Worth = 1e-4;
/// In its place, these put an object above all that are less protected, at any age.
const RECENT: Worth = 1e20;
const SOFT_PINNED: Worth = 1e40;

/// Each block is worth this share less than the one before it, which decides between the donors
/// of one prompt.
const DEPTH: f64 = 1e-7;

#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    pub(super) used_at: u64,
    pub(crate) rhythm: Rhythm,
    /// Its position in the call that last used it.
    pub(super) depth: u16,
    pub(super) is_soft_pinned: bool,
    /// The prompts that went on from it with blocks of their own.
    pub(crate) branches: u8,
    pub(crate) demand: Demand,
}

/// How far the latest request for an object has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Demand {
    /// It is over, and was counted.
    #[default]
    Met,
    /// The object was found, and is yet to be got.
    Found,
    /// The same, but behind a key that was missing.
    Stranded,
    /// It was computed again though it was there, by all appearances.
    Skipped,
    /// It was missing, and its put is unfinished.
    Missed(Miss),
}

/// Says what objects are worth now.
#[derive(Clone, Copy)]
pub(super) struct Scorer<'a> {
    pub(super) marks: &'a Paged<Mark>,
    pub(super) densities: &'a HitDensity,
    pub(super) clock: u64,
    /// The age up to which an object is recent.
    pub(super) recent: u64,
}

impl Mark {
    /// Its own worth, given that of its run.
    pub(super) fn at_depth(&self, worth: Worth) -> Worth {
        worth * (1.0 - f64::from(self.depth) * DEPTH)
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth.into()
    }

    pub(super) fn ghost(&self, fate: Miss) -> Ghost {
        Ghost {
            rhythm: self.rhythm,
            fate,
            used_at: self.used_at as u32,
        }
    }
}

impl<'a> Scorer<'a> {
    pub(super) fn mark(self, slot: Slot) -> &'a Mark {
        &self.marks[slot.0]
    }

    pub(super) fn is_recent(self, mark: &Mark) -> bool {
        self.clock - mark.used_at <= self.recent
    }

    pub(super) fn worth(self, mark: &Mark) -> Worth {
        let age = self.clock - mark.used_at;
        // A put's own reader must find it, however poor the odds.
        let recency = match self.is_recent(mark) {
            _ if mark.is_soft_pinned => SOFT_PINNED,
            true => RECENT,
            false => RECENCY,
        };
        Worth::from(self.densities.density(mark.rhythm.class(), age)) + recency / (age + 1) as Worth
    }

    /// A guess is no ground for turning a block away, so only a measured rhythm has a limit.
    pub(super) fn claim(self, rhythm: Rhythm) -> Worth {
        match rhythm.is_measured() {
            true => {
                Worth::from(self.densities.density(rhythm.class(), 0))
                    + RECENCY / (self.recent + 1) as Worth
            }
            false => Worth::INFINITY,
        }
    }
}

const _: () = assert!(size_of::<Mark>() <= 16);
