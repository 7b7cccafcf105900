//! What each object is worth: the hits that it promises for the time that it would stay.
//!
//! Objects fall into classes by their [`Rhythm`]. The policy learns at what ages each class is used
//! again, from hits and from puts of keys that it evicted, and so needs no setting for the size of
//! the store or the kind of load. Time is counted in the keys that requests have named.
//!
//! An object that is leased, hard-pinned, guarded or unfinished is withheld from the policy, so
//! finding a victim never means stepping over one.

mod ghosts;
mod hit_density;
mod queues;
mod rhythm;
mod score;
mod shadows;

use std::iter;

use store_protocol::Miss;

use self::ghosts::{Ghost, Ghosts};
use self::hit_density::HitDensity;
use self::queues::EvictionQueues;
pub(crate) use self::rhythm::Rhythm;
use self::rhythm::UNKNOWN;
pub(crate) use self::score::{Demand, Worth};
use self::score::{Mark, Scorer};
use self::shadows::Shadows;
pub(crate) use self::shadows::{Misses, OWN_SIZE, SIZES};
use super::ids::Slot;
use super::tables::{Paged, prefetch};

/// An object is recent for as many ticks as this share of the store has objects.
const RECENT_SHARE: usize = 16;

/// A donor is priced by the victim that comes after this share of its objects, or this many.
const PRICE_SHARE: usize = 16;
const MAX_PRICE_DEPTH: usize = 256;

/// The fewest ticks between two reviews of the hit densities.
const MIN_REVIEW_TICKS: u64 = 4096;

#[derive(Default)]
pub(crate) struct Policy {
    /// By slot.
    pub(super) marks: Paged<Mark>,
    by_donor: EvictionQueues,
    /// Kept only where tenants have quotas.
    by_tenant: Option<EvictionQueues>,
    ghosts: Ghosts,
    shadows: Shadows,
    densities: HitDensity,
    pub(super) clock: u64,
    /// The ticks that the next request is to add.
    owed_ticks: u64,
    /// The objects in memory.
    population: usize,
    reviewed_at: u64,
    arrivals_since_review: usize,
}

/// A key that a put is to store.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    hash: u64,
    pub(crate) mark: Mark,
    /// Its rhythm until now and the time since its last use, if it has a past.
    past: Option<(Rhythm, u64)>,
    pub(crate) cause: Miss,
}

/// What an object is worth, whether or not it can be evicted.
#[derive(Clone, Copy)]
pub(crate) struct Score {
    /// That of its run.
    pub(crate) worth: Worth,
    pub(crate) used_at: u64,
    pub(crate) depth: u16,
}

/// A macro, so that it borrows only the fields that it names.
macro_rules! scorer {
    ($policy:ident) => {
        Scorer {
            marks: &$policy.marks,
            densities: &$policy.densities,
            clock: $policy.clock,
            recent: ($policy.population / RECENT_SHARE) as u64,
        }
    };
}

impl Policy {
    /// Only recent and soft-pinned objects are worth more.
    pub(crate) const PROTECTED: Worth = 1e3;

    pub(crate) fn new(has_quotas: bool) -> Self {
        Self {
            by_tenant: has_quotas.then(EvictionQueues::default),
            ..Self::default()
        }
    }

    /// The store has room for `capacity` bytes, on disks too, and holds so many `objects`.
    pub(crate) fn fit(&mut self, capacity: u64, objects: usize) {
        self.shadows.fit(capacity, objects);
    }

    pub(crate) fn shadow_misses(&self) -> Misses {
        self.shadows.misses()
    }

    pub(crate) fn population(&self) -> usize {
        self.population
    }

    pub(crate) fn now(&self) -> u64 {
        self.clock
    }

    /// A request names `keys` keys, in a store with `population` objects in memory.
    pub(crate) fn advance(&mut self, keys: usize, population: usize) {
        self.clock += keys as u64 + std::mem::take(&mut self.owed_ticks);
        self.population = population;
        if self.clock - self.reviewed_at >= scorer!(self).recent.max(MIN_REVIEW_TICKS) {
            let arrivals = std::mem::take(&mut self.arrivals_since_review);
            let horizon = population + Ghosts::room_for(population);
            self.densities.review(arrivals as f64 / horizon as f64);
            self.reviewed_at = self.clock;
        }
    }

    /// The request goes on with `keys` more.
    pub(crate) fn advance_later(&mut self, keys: usize) {
        self.owed_ticks += keys as u64;
    }

    pub(crate) fn is_recent(&self, time: u64) -> bool {
        self.clock - time <= scorer!(self).recent
    }

    /// Whether the latest request of all has found this object, and not got it.
    pub(crate) fn was_just_found(&self, slot: Slot) -> bool {
        let mark = &self.marks[slot.0];
        (mark.demand, mark.used_at) == (Demand::Found, self.clock)
    }

    pub(crate) fn mark(&mut self, slot: Slot) -> &mut Mark {
        &mut self.marks[slot.0]
    }

    pub(crate) fn prefetch_marks(&self, slots: impl Iterator<Item = Slot>) {
        prefetch(slots.map(|it| self.marks[it.0].used_at));
    }

    /// Prefetches what it takes to [withhold](Self::withhold) these objects.
    pub(crate) fn prefetch_queues(&self, slots: &[Slot]) {
        self.by_donor.prefetch(slots);
        self.by_tenant.iter().for_each(|it| it.prefetch(slots));
    }

    /// Prefetches what it may [recall](Self::recall) of the keys with these hashes.
    pub(crate) fn prefetch_ghosts(&self, hashes: impl Iterator<Item = u64>) {
        self.ghosts.prefetch(hashes);
    }

    /// The slot has an object from an earlier master. Each has a tick of its own, or they would
    /// all be one run.
    pub(crate) fn adopt(&mut self, slot: Slot) {
        self.clock += 1;
        self.mark(slot).used_at = self.clock;
    }

    /// The slot has a new object, of which nothing is known.
    pub(crate) fn reset(&mut self, slot: Slot) {
        *self.marks.get_or_blank(slot.0) = Mark {
            used_at: self.clock,
            ..Mark::default()
        };
    }

    /// A request found this object at `depth`. Says whether that is a new use, after which it must
    /// be offered again. Uses that follow each other closely count as one.
    pub(crate) fn note_use(&mut self, slot: Slot, depth: usize) -> bool {
        let Mark {
            rhythm, used_at, ..
        } = *self.mark(slot);
        if self.is_recent(used_at) {
            return false;
        }
        let (now, age) = (self.clock, self.clock - used_at);
        let next = rhythm.after(age);
        self.learn(Some((rhythm, age)), next);
        let mark = self.mark(slot);
        (mark.rhythm, mark.used_at, mark.depth) = (next, now, clamp_depth(depth));
        true
    }

    /// A get missed the key with this hash. Its reader may never put it, and so never show the reuse.
    pub(crate) fn note_vain_get(&mut self, hash: u64) {
        let arrival = self.recall(hash, None, self.clock, 0, Rhythm::default());
        let recent = scorer!(self).recent;
        if arrival.past.is_some_and(|(_, age)| age > recent) {
            self.learn(arrival.past, arrival.mark.rhythm);
            self.add_ghost(hash, arrival.mark.ghost(arrival.cause));
        }
    }

    /// Has the shadows follow a new use of an object whose copies take `bytes`.
    pub(crate) fn shadow_use(&mut self, slot: Slot, hash: u64, bytes: impl FnOnce() -> u64) {
        if self.shadows.is_sampled(hash) {
            let mark = *self.mark(slot);
            self.shadows.need(hash, bytes(), mark, scorer!(self));
        }
    }

    /// The object was taken for the last of its prompt, which then went on.
    pub(crate) fn note_prompt_extended(&mut self, slot: Slot) {
        let rhythm = self.mark(slot).rhythm;
        self.densities.undo_entry(rhythm.class());
        self.densities.note_entry(rhythm.with_last(false).class());
        self.mark(slot).rhythm = rhythm.with_last(false);
    }

    /// Recalls a key that a request has needed at `time` and `depth`, from the `old` object that it
    /// still has or else from the ghosts. If it has no past it gets `rhythm`.
    pub(crate) fn recall(
        &self,
        hash: u64,
        old: Option<Slot>,
        time: u64,
        depth: usize,
        rhythm: Rhythm,
    ) -> Arrival {
        let ghost = old.map(|slot| self.marks[slot.0].ghost(Miss::Lost));
        let ghost = ghost.or_else(|| self.ghosts.find(hash));
        let past = ghost.map(|it| {
            let age = u64::from((self.clock as u32).wrapping_sub(it.used_at));
            (it.rhythm, age.saturating_sub(self.clock - time))
        });
        let rhythm = match past {
            Some((known, age)) if age <= scorer!(self).recent => known,
            Some((known, age)) => known.after(age),
            None => rhythm,
        };
        Arrival {
            hash,
            mark: Mark {
                used_at: time,
                rhythm,
                depth: clamp_depth(depth),
                ..Mark::default()
            },
            past,
            cause: ghost.map_or(Miss::NeverStored, |it| it.fate),
        }
    }

    /// The most that victims may be worth for this key to be stored in their place.
    pub(crate) fn claim(&self, arrival: &Arrival) -> Worth {
        scorer!(self).claim(arrival.mark.rhythm)
    }

    /// The key takes `bytes` and has been given `slot`, or has given way at once.
    pub(crate) fn arrived(&mut self, arrival: &Arrival, bytes: u64, slot: Option<Slot>) {
        let Arrival {
            hash, mark, past, ..
        } = *arrival;
        if past.is_none_or(|(_, age)| age > scorer!(self).recent) {
            self.learn(past, mark.rhythm);
        }
        self.arrivals_since_review += 1;
        if self.shadows.is_sampled(hash) {
            self.shadows.need(hash, bytes, mark, scorer!(self));
        }
        match slot {
            Some(slot) => {
                *self.mark(slot) = mark;
                past.into_iter().for_each(|_| self.ghosts.remove(hash));
            }
            None => self.add_ghost(hash, mark.ghost(Miss::Evicted)),
        }
    }

    /// The object with this hash has left the store.
    pub(crate) fn departed(&mut self, slot: Slot, hash: u64, fate: Miss) {
        let ghost = self.mark(slot).ghost(fate);
        self.add_ghost(hash, ghost);
        if fate != Miss::Evicted && self.shadows.is_sampled(hash) {
            self.shadows.forget(hash);
        }
    }

    /// The object may be evicted from now on, by its `donors` and its `tenant`.
    pub(crate) fn offer(
        &mut self,
        slot: Slot,
        is_soft_pinned: bool,
        donors: impl Iterator<Item = usize>,
        tenant: usize,
    ) {
        self.mark(slot).is_soft_pinned = is_soft_pinned;
        self.by_donor.offer(slot, donors, scorer!(self));
        if let Some(by_tenant) = &mut self.by_tenant {
            by_tenant.offer(slot, iter::once(tenant), scorer!(self));
        }
    }

    /// The object is held, or gone.
    pub(crate) fn withhold(&mut self, slot: Slot) {
        self.by_donor.withhold(slot);
        self.by_tenant.iter_mut().for_each(|it| it.withhold(slot));
    }

    pub(crate) fn victim_on(&mut self, donor: usize) -> Option<(Slot, Worth)> {
        self.by_donor.victim(donor, scorer!(self))
    }

    /// About the objects that the donor would evict next, each with the worth of its run.
    pub(crate) fn victims_on(&mut self, donor: usize) -> impl Iterator<Item = (Slot, Worth)> {
        self.by_donor.victims(donor, scorer!(self))
    }

    /// Scores an object as of `clock`. If it has been used since, it counts as used just then.
    pub(crate) fn score(&self, slot: Slot, clock: u64, is_soft_pinned: bool) -> Score {
        let mark = self.marks[slot.0];
        let then = Mark {
            used_at: mark.used_at.min(clock),
            is_soft_pinned,
            ..mark
        };
        let scorer = Scorer {
            clock,
            ..scorer!(self)
        };
        Score {
            worth: scorer.worth(&then),
            used_at: mark.used_at,
            depth: mark.depth,
        }
    }

    /// About what the donor's victims are worth once a few have gone, if it has any. It is one of
    /// so many `donors`.
    pub(crate) fn price_on(&mut self, donor: usize, donors: usize) -> Option<Worth> {
        let depth = (self.population / donors.max(1) / PRICE_SHARE).clamp(1, MAX_PRICE_DEPTH);
        self.by_donor.price(donor, depth, scorer!(self))
    }

    pub(crate) fn note_eviction_on(&mut self, donor: usize) {
        self.by_donor.note_eviction(donor);
    }

    pub(crate) fn victim_of(&mut self, tenant: usize) -> Option<(Slot, Worth)> {
        self.by_tenant.as_mut()?.victim(tenant, scorer!(self))
    }

    fn learn(&mut self, past: Option<(Rhythm, u64)>, next: Rhythm) {
        if let Some((rhythm, age)) = past.filter(|(rhythm, _)| rhythm.class() != UNKNOWN) {
            self.densities.note_reuse(rhythm.class(), age);
        }
        self.densities.note_entry(next.class());
    }

    fn add_ghost(&mut self, hash: u64, ghost: Ghost) {
        self.ghosts.fit(self.population);
        self.ghosts.insert(hash, ghost);
    }
}

fn clamp_depth(depth: usize) -> u16 {
    depth.try_into().unwrap_or(u16::MAX)
}
