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
}

/// At which of its ends a path must be a preferred NIC.
#[derive(Clone, Copy, Debug)]
enum Match {
    Both,
    Either,
    Neither,
}

impl Class {
    pub(super) fn new(affinity: Affinity, usable: &[NicSet]) -> Self {
        let mut class = Self {
            affinity,
            required: Match::Both,
            queue: VecDeque::new(),
            bytes: 0,
        };
        class.reroute(usable);
        class
    }

    /// Takes the strictest match that has a path. `usable` has each rail's remote NICs.
    pub(super) fn reroute(&mut self, usable: &[NicSet]) {
        for required in [Match::Both, Match::Either, Match::Neither] {
            self.required = required;
            if (0..usable.len()).any(|rail| self.remotes(rail).meets(usable[rail])) {
                return;
            }
        }
    }

    /// The remote NICs to which `rail` may carry this work.
    pub(super) fn remotes(&self, rail: usize) -> NicSet {
        match (self.required, self.affinity.local.contains(rail)) {
            (Match::Both, false) => NicSet::default(),
            (Match::Both, true) | (Match::Either, false) => self.affinity.remote,
            (Match::Either, true) | (Match::Neither, _) => NicSet::ALL,
        }
    }
}
