//! Follows the puts that a donor's core has prepared, as it lists or drops them.

use store_protocol::{Commit, Id, Prepare, SEAL};

use crate::engine::places;
use crate::world::World;
use crate::{Checked, Safeguard, Seen};

impl World {
    pub(crate) fn prepared_copies(&self, at: usize) -> impl Iterator<Item = Commit> {
        self.donors[at].core.prepared().flat_map(Prepare::commits)
    }

    /// What a donor lists or has prepared.
    pub(crate) fn held_copies(&self, at: usize) -> impl Iterator<Item = Id> {
        let prepared = self.prepared_copies(at).map(|it| it.placement);
        self.listed_copies(at).chain(prepared)
    }

    pub(crate) fn take_seals(&mut self, at: usize) -> Checked {
        let (before, mut seals) = (
            Vec::from_iter(self.prepared_copies(at)),
            self.engines[at].seals.clone(),
        );
        if !self.has(Safeguard::SealCheck) {
            seals.fill(SEAL);
        }
        self.donors[at].core.take_seals(&seals);
        self.coverage[Seen::SealTaken] += (before.len() - self.prepared_copies(at).count()) as u64;
        self.follow_prepared(at, before)
    }

    /// Finds out what has become of copies that were prepared.
    pub(crate) fn follow_prepared(&mut self, at: usize, mut copies: Vec<Commit>) -> Checked {
        copies.retain(|copy| self.prepared_copies(at).all(|it| it != *copy));
        for copy in copies {
            if self.donors[at].core.lists(copy.placement) {
                self.list(at, &copy)?;
            } else {
                self.coverage.count(Seen::PreparedPutDropped);
                self.oracle.dropped_unsealed(copy.placement)?;
            }
        }
        Ok(())
    }

    pub(crate) fn list(&mut self, at: usize, copy: &Commit) -> Checked {
        let write = self.oracle.listed(copy)?;
        self.engines[at].list(copy.placement, write, places(&copy.extents, copy.len))
    }
}
