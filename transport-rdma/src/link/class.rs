//! Queued work that prefers the same NICs, and the paths that it may take.

use std::collections::VecDeque;

use crate::{
    nic_set::{Affinity, NicSet},
    plan::Work,
};

#[derive(Debug)]
pub(super) struct Class {
    pub affinity: Affinity,
    required: Match,
    pub queue: VecDeque<Work>,
    pub bytes: u64,
    /// The most bytes that were unfinished since the link last planned.
    pub peak: u64,
}

/// At which of its ends a path must be a preferred NIC.
#[derive(Clone, Copy, Debug)]
pub(super) enum Match {
    Both,
    Either,
    Neither,
}

impl Match {
    /// The strictest first.
    pub(super) const ALL: [Self; 3] = [Self::Both, Self::Either, Self::Neither];

    /// The remote NICs to which `rail` may carry work of `affinity`.
    pub(super) fn remotes(self, affinity: Affinity, rail: usize) -> NicSet {
        match (self, affinity.local.contains(rail)) {
            (Self::Both, false) => NicSet::default(),
            (Self::Both, true) | (Self::Either, false) => affinity.remote,
            (Self::Either, true) | (Self::Neither, _) => NicSet::ALL,
        }
    }
}

impl Class {
    pub(super) fn new(affinity: Affinity, usable: &[NicSet]) -> Self {
        let mut class = Self {
            affinity,
            required: Match::Both,
            queue: VecDeque::new(),
            bytes: 0,
            peak: 0,
        };
        class.reroute(usable);
        class
    }

    /// Takes the strictest match that has a path. `usable` has each rail's remote NICs.
    pub(super) fn reroute(&mut self, usable: &[NicSet]) {
        for required in Match::ALL {
            self.required = required;
            if self.has_path_in(usable) {
                return;
            }
        }
    }

    pub(super) fn has_path_in(&self, by_rail: &[NicSet]) -> bool {
        (0..by_rail.len()).any(|rail| self.remotes(rail).meets(by_rail[rail]))
    }

    /// The remote NICs to which `rail` may carry this work.
    pub(super) fn remotes(&self, rail: usize) -> NicSet {
        self.required.remotes(self.affinity, rail)
    }
}
