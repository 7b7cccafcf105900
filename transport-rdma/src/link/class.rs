//! Queued work that prefers the same NICs, and the paths that it may take.

use std::collections::VecDeque;

use crate::{
    placement::{Affinity, NicSet},
    plan::Work,
};

#[derive(Debug)]
pub(super) struct Class {
    pub affinity: Affinity,
    reach: Reach,
    pub queue: VecDeque<Work>,
    pub bytes: u64,
}

/// At which of its ends a path must be a preferred NIC.
#[derive(Clone, Copy, Debug)]
enum Reach {
    Both,
    Either,
    Neither,
}

impl Class {
    pub(super) fn new(affinity: Affinity, usable: &[NicSet]) -> Self {
        let mut class = Self {
            affinity,
            reach: Reach::Both,
            queue: VecDeque::new(),
            bytes: 0,
        };
        class.reroute(usable);
        class
    }

    /// Takes the narrowest reach that has a path. `usable` has each rail's remote NICs.
    pub(super) fn reroute(&mut self, usable: &[NicSet]) {
        for reach in [Reach::Both, Reach::Either, Reach::Neither] {
            self.reach = reach;
            if (0..usable.len()).any(|rail| self.remotes(rail).meets(usable[rail])) {
                return;
            }
        }
    }

    /// The remote NICs to which `rail` may carry this work.
    pub(super) fn remotes(&self, rail: usize) -> NicSet {
        match (self.reach, self.affinity.local.contains(rail)) {
            (Reach::Both, false) => NicSet::default(),
            (Reach::Both, true) | (Reach::Either, false) => self.affinity.remote,
            (Reach::Either, true) | (Reach::Neither, _) => NicSet::ALL,
        }
    }
}
