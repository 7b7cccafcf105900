//! The keys that were evicted lately, in eight bytes each.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::{CLASSES, Class};

/// A small store remembers more than its share, or it could not learn of late reuse.
const MIN_ROOM: usize = 1 << 17;

const WAYS: usize = 4;

/// A lossy table: a new ghost pushes out the oldest of its set, and a key may pass for another.
/// Either costs only a poorer guess.
#[derive(Default)]
pub(super) struct Ghosts {
    sets: Vec<[Ghost; WAYS]>,
}

/// A fingerprint, the class and the time of the last use; or all zero. Plain integers, so that a
/// large table is mapped as it fills, and not written out while calls wait.
type Ghost = [u32; 2];

impl Ghosts {
    pub(super) fn room_for(population: usize) -> usize {
        (2 * population).max(MIN_ROOM)
    }

    /// Starts afresh if the table is far from the size that `population` calls for.
    pub(super) fn fit(&mut self, population: usize) {
        let sets = Self::room_for(population) / WAYS;
        if !(sets / 2..2 * sets).contains(&self.sets.len()) {
            self.sets = vec![[[0; 2]; WAYS]; sets];
        }
    }

    pub(super) fn insert(&mut self, key: &[u8], class: Class, used_at: u32) {
        if let Some((set, fingerprint)) = self.find(key) {
            let last = set.iter().position(|it| it[0] == 0).unwrap_or(WAYS - 1);
            set[..=last].rotate_right(1);
            set[0] = [fingerprint | class as u32, used_at];
        }
    }

    /// Forgets `key`, and gives its class and the time of its last use.
    pub(super) fn take(&mut self, key: &[u8]) -> Option<(Class, u32)> {
        const CLASS_MASK: u32 = CLASSES as u32 - 1;
        let (set, fingerprint) = self.find(key)?;
        let ghost = set
            .iter_mut()
            .find(|it| it[0] & !CLASS_MASK == fingerprint)?;
        let [tag, used_at] = std::mem::take(ghost);
        Some((Class::ALL[(tag & CLASS_MASK) as usize], used_at))
    }

    /// The set of `key`, and its fingerprint, which is not zero and leaves room for a class.
    fn find(&mut self, key: &[u8]) -> Option<(&mut [Ghost; WAYS], u32)> {
        // Not the index's hash, whose random seed would make decisions differ between runs.
        let hash = FixedState::default().hash_one(key);
        let set = ((hash >> 32) * self.sets.len() as u64) >> 32;
        let fingerprint = (hash as u32 | 1).wrapping_mul(CLASSES as u32);
        Some((self.sets.get_mut(set as usize)?, fingerprint))
    }
}

const _: () = assert!(CLASSES.is_power_of_two());
