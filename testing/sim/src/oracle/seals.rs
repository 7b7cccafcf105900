//! Puts that are prepared on their donors, and are promised only once they are sealed.

use store_master::simulation::SessionId;
use store_protocol::{Commit, Id, Orders, Prepare};

use super::{Oracle, WriteId};
use crate::Checked;
use crate::election::Term;
use crate::keys::Key;

const DROPPED: &str = "its writer had sealed it, and its donor dropped it";

impl Oracle {
    /// Takes the puts that `orders` prepare. Any of them may be reported to a later master.
    pub(super) fn prepared(&mut self, session: SessionId, orders: &Orders) -> Checked {
        for copy in orders.prepares.iter().flat_map(Prepare::commits) {
            // A put that was released before its answer has no write.
            let id = self.by_id.get(&copy.version).copied();
            let Some((id, member)) = id.zip(self.members.get_mut(&session)) else {
                continue;
            };
            member.commits.push((orders.sequence, copy.placement));
            let (donor, start_count) = (member.donor, member.start_count);
            self.expect_copy(donor, start_count, &copy)?;
            if !std::mem::replace(&mut self.writes[id].is_being_written, true) {
                self.current.push(id);
            }
        }
        Ok(())
    }

    /// Takes a copy that a donor is given to prepare.
    pub(crate) fn told_of(&mut self, copy: &Commit) -> Checked {
        match self.by_id.contains_key(&copy.version) {
            true => self.listed(copy).map(drop),
            false => Ok(()),
        }
    }

    /// Takes the writer's word that the master has answered, and that all seals have landed.
    pub(crate) fn sealed(&mut self, id: WriteId) -> Checked {
        let write = &mut self.writes[id];
        (write.awaits_seals, write.is_sealed) = (false, write.is_acknowledged);
        match write.is_sealed && write.was_dropped_unsealed {
            true => Err(self.lost(id, DROPPED)),
            false => Ok(()),
        }
    }

    /// A writer that is told that its key exists takes that for a promise too.
    pub(super) fn said_to_exist(&mut self, term: Term, key: Key) {
        for id in self.current_of(key) {
            let write = &self.writes[id];
            if write.term == term && write.is_acknowledged && self.is_in_reach(term, id) {
                self.writes[id].awaits_seals = false;
            }
        }
    }

    /// Takes a prepared copy that its donor has given up.
    pub(crate) fn dropped_unsealed(&mut self, placement: Id) -> Checked {
        let Some(&id) = self.by_id.get(&placement) else {
            return Ok(());
        };
        let was_owed = !self.discount(|it| it.placement == placement).is_empty();
        self.unlisted(placement);
        let write = &mut self.writes[id];
        write.was_dropped_unsealed = true;
        match write.is_sealed || was_owed && self.donors_are_healthy {
            true => Err(self.lost(id, DROPPED)),
            false => Ok(()),
        }
    }

    /// Takes the end of a reservation that was never reported as written, and so is revoked.
    pub(super) fn revoked(&mut self, test: impl Fn((SessionId, u64)) -> bool) {
        let reservations = self.reserved.extract_if(.., |&call, _| test(call));
        for id in reservations.flat_map(|(_, writes)| writes).flatten() {
            self.writes[id].settled.get_or_insert(self.step);
        }
    }

    /// A master gives a key to one writer at a time, so the reservations before this step are over.
    pub(super) fn reserved_anew(&mut self, term: Term, key: Key) {
        for id in self.current_of(key) {
            let write = &mut self.writes[id];
            if write.term == term && write.is_being_written {
                write.settled.get_or_insert(self.step - 1);
            }
        }
    }
}
