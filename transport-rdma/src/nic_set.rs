//! NICs by their index: sets of them, and pairs.

use transport_core::PriorityMatrix;

/// The most NICs that are used, on this node and of a peer.
pub(crate) const MAX_NICS: usize = 64;

/// Some of one node's NICs, by index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NicSet(u64);

impl NicSet {
    pub(crate) const ALL: Self = Self(u64::MAX);

    /// Those of `nics` that `matrix` ranks best for `location`, or all if it ranks none of them.
    pub(crate) fn preferred(matrix: &PriorityMatrix, location: &str, nics: &[&str]) -> Self {
        let best: Self = matrix.best(location, nics).collect();
        match best.0.count_ones() as usize == nics.len() {
            true => Self::ALL,
            false => best,
        }
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn contains(self, nic: usize) -> bool {
        self.0 & (1 << nic) != 0
    }

    pub(crate) fn set(&mut self, nic: usize, is_member: bool) {
        self.0 = self.0 & !(1 << nic) | u64::from(is_member) << nic;
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl FromIterator<usize> for NicSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nics: I) -> Self {
        Self(nics.into_iter().fold(0, |set, nic| set | 1 << nic))
    }
}

/// The NICs that a slice's memory prefers at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Affinity {
    pub local: NicSet,
    pub remote: NicSet,
}

/// A local and a remote NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathId {
    pub local: usize,
    pub remote: usize,
}
