//! The registry: a leased leadership, and a roster that only the latest leader can write.

use std::time::Duration;

use store_master::simulation::StoredRoster;
use store_protocol::{Amendment, Roster};

use crate::Seen;
use crate::scenario::Keeping;
use crate::world::{Node, World, ms};

pub(crate) const LEASE: Duration = ms(3000);

/// Counts the cores that have been started, and so names one.
pub(crate) type Term = u32;

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) leader: usize,
    pub(crate) term: Term,
    lease_ends: Duration,
    roster: Option<Roster>,
}

impl World {
    pub(crate) fn reaches_registry(&self, node: Node) -> bool {
        self.scenario.keeping != Keeping::Election || self.cut_for(node, Node::Registry).is_zero()
    }

    /// The master that `node` would dial, if it has a core.
    pub(crate) fn resolve(&self, node: Node) -> Option<(usize, Term)> {
        let leader = self.registry.leader;
        let term = self.masters[leader].term()?;
        self.reaches_registry(node).then_some((leader, term))
    }

    /// Whether `node` can tell that the master of `term` leads no more.
    pub(crate) fn sees_successor(&self, node: Node, term: Term) -> bool {
        self.scenario.keeping == Keeping::Election
            && self.registry.term != term
            && self.reaches_registry(node)
    }

    /// Makes a master the leader if it can, and gives it the roster.
    pub(crate) fn campaign(&mut self, master: usize) -> Option<StoredRoster> {
        let is_taken =
            self.scenario.keeping == Keeping::Election && self.now < self.registry.lease_ends;
        if is_taken || !self.reaches_registry(Node::Master(master)) {
            return None;
        }
        if self.registry.term > 0 && self.registry.leader != master {
            self.coverage.count(Seen::Takeover);
        }
        self.registry.leader = master;
        self.registry.term += 1;
        self.registry.lease_ends = self.now + LEASE;
        if self.scenario.keeping == Keeping::Nothing {
            return Some(StoredRoster::None);
        }
        if self.scenario.loses_state && self.exam.is_none() && self.rng.u8(..3) == 0 {
            self.coverage[Seen::StateLost] += u64::from(self.registry.roster.take().is_some());
        }
        let roster = self.registry.roster.clone().map(Box::new);
        Some(roster.map_or(StoredRoster::Blank, StoredRoster::Kept))
    }

    pub(crate) fn renew_lease(&mut self, master: usize, term: Term) -> bool {
        let holds = self.registry.term == term && self.now < self.registry.lease_ends;
        let is_renewed = holds && self.reaches_registry(Node::Master(master));
        if is_renewed {
            self.registry.lease_ends = self.now + LEASE;
        }
        is_renewed
    }

    /// Returns whether the roster is now durable.
    pub(crate) fn save_roster(&mut self, term: Term, amendment: Amendment) -> bool {
        if self.registry.term != term {
            self.coverage.count(Seen::SaveFenced);
            return false;
        }
        self.trace(format_args!("the registry keeps {amendment:?}"));
        self.coverage.count(Seen::RosterSaved);
        let roster = self.registry.roster.get_or_insert_default();
        assert!(roster.is_followed_by(&amendment));
        roster.apply(amendment);
        true
    }
}
