//! The keys that a roster remembers.

use std::collections::BTreeMap;

use crate::Id;

/// The first bits of a fingerprint name its run. A full roster then has runs of about 256.
const RUN_BITS: u32 = 11;

/// [Fingerprints](crate::fingerprint) in order, each with the era of its key's latest write.
///
/// A master walks them all while calls wait. So they lie in sorted runs, and not in a tree, whose
/// small nodes would each miss the CPU's cache.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MissedKeys {
    /// None is empty.
    runs: BTreeMap<u64, Vec<(u64, Id)>>,
    len: usize,
}

impl MissedKeys {
    /// How many keys there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The era of the latest write of `key`.
    pub fn era_of(&self, key: u64) -> Option<Id> {
        let run = self.runs.get(&run_of(key))?;
        let at = run.binary_search_by_key(&key, |it| it.0).ok()?;
        Some(run[at].1)
    }

    /// Each key with its era.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Id)> {
        self.runs.values().flatten().copied()
    }

    /// The same, in slices whose keys share an era.
    pub(crate) fn stretches(&self) -> impl Iterator<Item = &[(u64, Id)]> {
        (self.runs.values()).flat_map(|run| run.chunk_by(|a, b| a.1 == b.1))
    }

    pub(crate) fn note(&mut self, key: u64, era: Id) {
        let run = self.runs.entry(run_of(key)).or_default();
        match run.binary_search_by_key(&key, |it| it.0) {
            Ok(at) => run[at].1 = era.max(run[at].1),
            Err(at) => {
                run.insert(at, (key, era));
                self.len += 1;
            }
        }
    }

    pub(crate) fn retain(&mut self, keeps: impl Fn(Id) -> bool) {
        self.runs.retain(|_, run| {
            run.retain(|it| keeps(it.1));
            !run.is_empty()
        });
        self.len = self.runs.values().map(Vec::len).sum();
    }
}

fn run_of(key: u64) -> u64 {
    key >> (u64::BITS - RUN_BITS)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_agrees_with_a_tree(
            writes in prop::collection::vec((0..4_u64, 0..8_u64, 0..4_u64), 0..64),
            oldest in 0..5_u64,
        ) {
            let era = |serial| Id { epoch: 1, serial };
            let (mut keys, mut model) = (MissedKeys::default(), BTreeMap::<_, Id>::new());
            for (high, low, serial) in writes {
                let key = high << 62 | low;
                prop_assert_eq!(keys.era_of(key), model.get(&key).copied());
                keys.note(key, era(serial));
                let known = model.entry(key).or_default();
                *known = era(serial).max(*known);
            }
            prop_assert_eq!(keys.len(), model.len());

            keys.retain(|it| it >= era(oldest));
            model.retain(|_, it| *it >= era(oldest));
            prop_assert_eq!(keys == MissedKeys::default(), model.is_empty());
            prop_assert_eq!(Vec::from_iter(keys.iter()), Vec::from_iter(model));
        }
    }
}
