//! The keys that left the store lately, in eight bytes each.

use store_protocol::Miss;

use super::rhythm::Rhythm;
use crate::core::tables::{Paged, prefetch};

/// A small store remembers more than its share, or it could not learn of late reuse.
const MIN_ROOM: usize = 1 << 18;

const WAYS: usize = 4;

/// Ghosts fall anywhere, so at first each takes a new page. That is kept to the system's.
const PAGE_SETS: usize = 4096 / size_of::<[Packed; WAYS]>();

const FATES: [Miss; 3] = [Miss::Evicted, Miss::Lost, Miss::Removed];
const FATE_BITS: u32 = 2;
const FINGERPRINT: u32 = u32::MAX << (Rhythm::BITS + FATE_BITS);

/// A lossy table: a new ghost pushes out the oldest of its set, and a key may pass for another.
/// Either costs only a poorer guess.
#[derive(Default)]
pub(super) struct Ghosts {
    sets: Paged<[Packed; WAYS], PAGE_SETS>,
    len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ghost {
    pub(super) rhythm: Rhythm,
    pub(super) fate: Miss,
    /// The low bits of the clock.
    pub(super) used_at: u32,
}

/// A fingerprint with the rhythm and the fate, and the time; or all zero.
type Packed = [u32; 2];

impl Ghosts {
    pub(super) fn room_for(population: usize) -> usize {
        (2 * population).max(MIN_ROOM)
    }

    /// Grows if the table is far too small for `population`. Its ghosts then lie in the wrong sets,
    /// until new ones push them out. It never shrinks, since a store that has just lost most of its
    /// keys needs to remember them.
    pub(super) fn fit(&mut self, population: usize) {
        let sets = Self::room_for(population) / WAYS;
        if self.len < sets / 2 {
            self.len = sets;
        }
    }

    pub(super) fn prefetch(&self, hashes: impl Iterator<Item = u64>) {
        let sets = hashes.filter_map(|it| self.sets.get(self.place_of(it).0));
        prefetch(sets.map(|it| it[0][0] ^ it[WAYS - 1][0]));
    }

    pub(super) fn insert(&mut self, hash: u64, ghost: Ghost) {
        let (set, fingerprint) = self.place_of(hash);
        let fate = FATES.iter().position(|&it| it == ghost.fate);
        if let Some(fate) = fate {
            let set = self.sets.get_or_blank(set);
            let is_spare = |it: &Packed| it[0] == 0 || it[0] & FINGERPRINT == fingerprint;
            let last = set.iter().position(is_spare).unwrap_or(WAYS - 1);
            set.copy_within(..last, 1);
            let tag = fingerprint | u32::from(ghost.rhythm.0) << FATE_BITS | fate as u32;
            set[0] = [tag, ghost.used_at];
        }
    }

    pub(super) fn find(&self, hash: u64) -> Option<Ghost> {
        let (set, way) = self.position(hash)?;
        let [tag, used_at] = self.sets[set][way];
        Some(Ghost {
            rhythm: Rhythm(((tag & !FINGERPRINT) >> FATE_BITS) as u16),
            fate: FATES[tag as usize % (1 << FATE_BITS)],
            used_at,
        })
    }

    pub(super) fn remove(&mut self, hash: u64) {
        if let Some((set, way)) = self.position(hash) {
            self.sets[set][way] = [0; 2];
        }
    }

    fn position(&self, hash: u64) -> Option<(u32, usize)> {
        let (set, fingerprint) = self.place_of(hash);
        let mut ways = self.sets.get(set)?.iter();
        Some((set, ways.position(|it| it[0] & FINGERPRINT == fingerprint)?))
    }

    /// The set of a key, and its fingerprint, which is not zero.
    fn place_of(&self, hash: u64) -> (u32, u32) {
        let set = ((hash >> 32) * self.len as u64) >> 32;
        let fingerprint = (hash as u32).max(!FINGERPRINT + 1) & FINGERPRINT;
        (set as u32, fingerprint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_has_one_ghost_and_the_oldest_are_forgotten() {
        let (mut ghosts, mut rng) = (Ghosts::default(), fastrand::Rng::with_seed(1));
        ghosts.fit(1);
        let ghost = |fate, used_at| Ghost {
            rhythm: Rhythm::of_new(9).after(700).with_last(true),
            fate,
            used_at,
        };
        let hashes: Vec<_> = (0..4 * MIN_ROOM).map(|_| rng.u64(..)).collect();
        hashes
            .iter()
            .for_each(|&hash| ghosts.insert(hash, ghost(Miss::Evicted, 1)));
        assert!(
            hashes[..1000]
                .iter()
                .filter_map(|&it| ghosts.find(it))
                .count()
                < 10
        );

        let last = hashes[hashes.len() - 1];
        for fate in FATES {
            ghosts.insert(last, ghost(fate, 2));
            assert_eq!(ghosts.find(last), Some(ghost(fate, 2)));
        }
        ghosts.remove(last);
        assert_eq!(ghosts.find(last), None);
    }
}
