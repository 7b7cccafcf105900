//! What may be returned and what must not be lost, worked out from the masters' messages alone.
//!
//! An answer counts as acknowledged once a core has decided on it, since the core cannot know
//! whether it arrives.

mod calls;
mod copies;
mod disks;
mod evictions;
mod losses;
mod seals;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use store_master::simulation::{Event, Output, SessionId, StoredRoster};
use store_protocol::{Call, FromMaster, Id, Reply, ToMaster};

use self::calls::Pending;
use self::copies::{Copy, DonorRecord, Membership};
use self::losses::Amnesia;
use crate::election::Term;
use crate::engine::{Byte, is_whole};
use crate::keys::Key;
use crate::scenario::{Scenario, Weather};
use crate::{Checked, Violation};

pub(crate) type WriteId = usize;
type Step = u64;

#[derive(Default)]
pub(crate) struct Oracle {
    pub(crate) step: Step,
    now: Duration,
    donor_count: usize,
    donors_are_healthy: bool,
    /// Whether the master evicts ahead of need, and whether it is free to do so now.
    trims: bool,
    may_trim: bool,
    has_quotas: bool,
    /// Those of puts that were given up, which a master that holds its calls is yet to see.
    held_allowances: BTreeMap<Term, u64>,
    disk_grace: Duration,

    writes: Vec<Write>,
    /// By version, and by the placement of each copy that was committed.
    by_id: BTreeMap<Id, WriteId>,
    /// The writes that are prepared or whose writer has ended them, until they are superseded for good.
    current: Vec<WriteId>,
    pending: BTreeMap<(SessionId, u64), Pending>,
    /// Each key's write, by the call that reserved it.
    reserved: BTreeMap<(SessionId, u64), Vec<Option<WriteId>>>,

    members: BTreeMap<SessionId, Membership>,
    donors: BTreeMap<u64, DonorRecord>,
    amnesia: Amnesia,
}

/// One attempt to put one value.
#[derive(Default)]
struct Write {
    key: Key,
    version: Id,
    len: usize,
    replicas: usize,
    is_upsert: bool,
    is_hard_pinned: bool,
    /// Unlike that, this knows of a pin that was inherited.
    is_listed_as_hard_pinned: bool,
    term: Term,
    began: Step,
    /// By then it had taken effect, or its master could no longer make it do so.
    settled: Option<Step>,
    has_landed: bool,
    /// It is prepared, and its master has not heard that it has ended.
    is_being_written: bool,
    /// Its master's answer is no promise yet.
    awaits_seals: bool,
    /// Its writer has had that answer, and seen all its seals land.
    is_sealed: bool,
    was_dropped_unsealed: bool,
    has_lost_a_copy: bool,
    was_spilled: bool,
    /// A further copy has given way, and will not be rebuilt.
    has_shed_a_copy: bool,
    is_grouped: bool,
    is_acknowledged: bool,
    /// The donors that were lost before it was answered, and so may count as having missed it.
    missed_by: BTreeSet<u64>,
    /// Whether the store has been given a reason to let go of it.
    is_released: bool,
    supersessions: Vec<Supersession>,
    copies: Vec<Copy>,
}

/// The acknowledgement of a later put or remove of the same key.
struct Supersession {
    at: Step,
    term: Term,
    /// It skipped a donor with a copy, in one of the two cases where a loss of state may undo it.
    is_fragile: bool,
}

impl Oracle {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        Self {
            donor_count: scenario.donors,
            donors_are_healthy: scenario.weather == Weather::MasterKills,
            trims: scenario.config.watermark.is_some() || scenario.config.quotas.is_some(),
            has_quotas: scenario.config.quotas.is_some(),
            disk_grace: scenario.config.disk_grace,
            ..Self::default()
        }
    }

    pub(crate) fn advance(&mut self, now: Duration) {
        self.step += 1;
        self.now = now;
    }

    pub(crate) fn reign_began(&mut self, term: Term, stored: &StoredRoster) {
        self.held_allowances.insert(term, 0);
        self.note_stored_roster(term, stored);
    }

    pub(crate) fn reign_ended(&mut self, term: Term) {
        self.abandon_calls(|_, call| call.term == term);
        let members = self.members.extract_if(.., |_, it| it.term == term);
        for (_, member) in members.collect::<Vec<_>>() {
            self.doubt_unanswered_spills(&member);
        }
        for write in self.writes.iter_mut().filter(|it| it.term == term) {
            write.settled.get_or_insert(self.step);
        }
    }

    /// Takes an event on its way into a core.
    pub(crate) fn heard(&mut self, term: Term, event: &Event) {
        self.may_trim = self.trims && matches!(event, Event::Background);
        match event {
            Event::Received(session, ToMaster { id, call }) => match call {
                Some(call @ (Call::Join(_) | Call::Ack(_) | Call::Fetched(_) | Call::Leave(_))) => {
                    self.donor_said(term, *session, call);
                }
                Some(call) => self.client_said(term, (*session, *id), call),
                None => {}
            },
            Event::Closed(session) => self.closed(*session),
            _ => {}
        }
    }

    /// Takes all that a core made of one event.
    pub(crate) fn decided(&mut self, term: Term, outputs: &[Output]) -> Checked {
        let evicts = outputs
            .iter()
            .any(|it| matches!(it, Output::Evicted { .. }));
        // A core may decide on answers before the orders and closings that explain them.
        let (mut forgets, mut allowance) = (Vec::new(), 0);
        for output in outputs {
            match output {
                Output::Close(session) => self.closed(*session),
                Output::Send(session, FromMaster { reply, .. }) => match reply {
                    Some(Reply::Orders(orders)) => {
                        self.ordered(*session, orders)?;
                        allowance += evictions::allowance_in(orders);
                        forgets.extend(orders.forgets.iter().map(|&it| (*session, it)));
                    }
                    Some(Reply::Left(left)) => self.left(*session, left.lost_objects)?,
                    _ => {}
                },
                _ => {}
            }
        }
        // One donor's forget may rest on another's spill.
        let mut evicted = Vec::new();
        for (session, placement) in forgets {
            evicted.extend(self.forgotten(session, placement, evicts)?);
        }
        self.check_evictions(term, &evicted, allowance)?;
        if evicts {
            self.evicted_unseen(term);
        }
        for output in outputs {
            match output {
                Output::Send(session, FromMaster { id, reply }) => match reply {
                    Some(Reply::Joined(_)) => self.joined(*session),
                    Some(Reply::Orders(orders)) => self.prepared(*session, orders)?,
                    Some(reply) => self.answered((*session, *id), reply)?,
                    None => {}
                },
                Output::Deposed => self.reign_ended(term),
                _ => {}
            }
        }
        Ok(())
    }

    fn closed(&mut self, session: SessionId) {
        self.abandon_calls(|id, _| id.0 == session);
        self.revoked(|id| id.0 == session);
        self.donor_closed(session);
    }

    pub(crate) fn write_of(&self, id: Id) -> Checked<WriteId> {
        let unknown = || Violation::Protocol(format!("no put was given {id:?}"));
        self.by_id.get(&id).copied().ok_or_else(unknown)
    }

    /// Checks what a get that `began` at some step has from the master of `term`. Returns the term
    /// in which the value was put.
    pub(crate) fn returned(
        &self,
        key: Key,
        bytes: &[Byte],
        began: Step,
        term: Term,
    ) -> Checked<Term> {
        let fits = |&id: &WriteId| {
            let write = &self.writes[id];
            write.key == key && write.len == bytes.len() && is_whole(bytes, id)
        };
        let Some(id) = bytes[0].map(|(id, _)| id).filter(fits) else {
            return Err(Violation::WrongBytes(format!("{key} gave {bytes:?}")));
        };
        let write = &self.writes[id];
        let lineage = |term| self.amnesia.lineage_of(term);
        let binds = |it: &&Supersession| {
            it.at < began && (!it.is_fragile || lineage(it.term) == lineage(term))
        };
        match write.supersessions.iter().find(binds) {
            None => Ok(write.term),
            Some(Supersession { at, .. }) => Err(Violation::Stale(format!(
                "{key} gave {:?}, which was superseded at step {at}",
                write.version
            ))),
        }
    }

    /// Takes the end of a forced sweep.
    pub(crate) fn purged(&mut self, keys: &[Key], began: Step, term: Term) {
        for &key in keys {
            self.supersede(key, began, term, false);
        }
    }

    /// Takes the acknowledgement of a put or remove that `began` at some step.
    fn supersede(&mut self, key: Key, began: Step, term: Term, is_plain_put: bool) {
        for id in self.current_of(key) {
            let write = &self.writes[id];
            if write.settled.is_none_or(|settled| settled >= began) {
                continue;
            }
            // A forget that was not synced may have been undone, so any copy on a disk counts.
            let is_skipped = |copy: &Copy| !self.stays(term, copy.donor);
            let has_skipped = write.was_spilled || write.copies.iter().any(is_skipped);
            let is_fragile = has_skipped && self.amnesia.may_forget(term, is_plain_put);
            let write = &mut self.writes[id];
            write.is_released = true;
            write.supersessions.push(Supersession {
                at: self.step,
                term,
                is_fragile,
            });
            if !is_fragile {
                self.current.retain(|&it| it != id);
            }
        }
    }

    fn current_of(&self, key: Key) -> Vec<WriteId> {
        let current = self.current.iter().copied();
        current.filter(|&id| self.writes[id].key == key).collect()
    }

    /// Whether the store must still have this write.
    fn is_owed(&self, id: WriteId) -> bool {
        let write = &self.writes[id];
        // A value that comes back after a loss of state wins if its master's clock was ahead.
        let outranks = |&other: &WriteId| {
            let other = &self.writes[other];
            other.key == write.key && other.version > write.version && other.began < write.began
        };
        write.is_acknowledged
            && !write.awaits_seals
            && !write.is_released
            && !self.pending.values().any(|it| it.threatens(write.key))
            && (self.amnesia.is_absent() || !self.current.iter().any(outranks))
    }

    fn lost(&self, id: WriteId, how: &str) -> Violation {
        let Write { key, version, .. } = self.writes[id];
        Violation::Lost(format!("{key}, {version:?}: {how}"))
    }
}
