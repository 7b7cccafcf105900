//! The donors that the master knows, and what they owe.

mod donor;
mod hosts;
mod key_sets;
mod orders;
mod sampler;
mod seals;
mod spill_candidates;

use std::ops;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use store_protocol::{Commit, DonorIdentity, Extent, Id, Join, Orders, micros};

pub(crate) use self::donor::{Donor, JoinState, LeaveRequest};
pub(crate) use self::hosts::Hosts;
use self::key_sets::KeyFilter;
use self::orders::OrderStream;
pub(crate) use self::orders::{AfterAck, ID_BYTES, PendingOrder};
pub(crate) use self::sampler::{Candidates, DonorSampler};
use super::ids::{BarrierId, CallId, DonorId, SessionId};
use super::objects::Replica;
use super::space::Extents;
use super::tables::Garbage;

#[derive(Default)]
pub(crate) struct Donors {
    known: Slab<Donor>,
    by_session: HashMap<SessionId, DonorId>,
    /// The connected ones, by their own id.
    by_id: HashMap<u64, DonorId>,
    /// Those that may have unsent orders.
    ordered: Vec<DonorId>,
    /// Those that may owe forgets.
    owing: Vec<DonorId>,
    /// The keys that expelled donors may still hold.
    pub(crate) left_behind: KeyFilter,
    /// Whether one has become readable or stopped being so, since the feed last cleared this.
    pub(crate) has_readability_changed: bool,
    /// Under each name by which a put may prefer them.
    by_name: HashMap<String, SmallVec<[DonorId; 1]>>,
}

impl Donors {
    pub(crate) fn insert(
        &mut self,
        call: CallId,
        join: Join,
        hosts: &mut Hosts,
        now: Duration,
    ) -> DonorId {
        let id = DonorId(self.known.vacant_key() as u32);
        let host = hosts.add_donor(&join.address, id);
        let donor = Donor::new(call, join, host, now);
        for name in donor.names() {
            self.by_name.entry_ref(name).or_default().push(id);
        }
        self.known.insert(donor);
        id
    }

    /// Every change of state goes through here.
    pub(crate) fn set_state(&mut self, id: DonorId, state: JoinState) {
        let was_readable = self[id].is_readable();
        self[id].state = state;
        self.has_readability_changed |= self[id].is_readable() != was_readable;
    }

    /// Starts the donor's stream on the connection of `join`, with a fence below `floor`.
    pub(crate) fn connect(
        &mut self,
        id: DonorId,
        join: CallId,
        floor: Id,
        seals: Extent,
        now: Duration,
    ) {
        self.by_id.insert(self[id].site.donor, id);
        self.by_session.insert(join.session, id);
        self.ordered.push(id);
        let donor = &mut self[id];
        (donor.join, donor.joined_at, donor.has_answered) = (join, now, false);
        (donor.idle_ticks, donor.unsynced_ticks) = (0, 0);
        donor.stream.restart(floor, seals);
    }

    /// Ends the donor's stream, and returns the barriers that were waiting for it.
    ///
    /// Space that awaited a fence is free at once, since the next stream starts with a wider one.
    pub(crate) fn disconnect(&mut self, id: DonorId) -> Vec<BarrierId> {
        let (session, donor) = (self[id].join.session, self[id].site.donor);
        self.by_id.remove(&donor);
        self.by_session.remove(&session);
        self.ordered.retain(|&other| other != id);
        self.set_state(id, JoinState::Absent);
        let donor = &mut self[id];
        let due = donor.stream.interrupt();
        donor.settle(due)
    }

    /// Gives up the stream of a donor that has no connection.
    pub(crate) fn expel(&mut self, id: DonorId, garbage: &mut Garbage) {
        self.set_state(id, JoinState::Expelled);
        let mut stream = std::mem::take(&mut self[id].stream);
        for keys in stream.take_owed_keys() {
            self.left_behind.insert_all(keys);
        }
        garbage.push(stream);
    }

    /// Takes out a donor that no copy refers to.
    pub(crate) fn remove(&mut self, id: DonorId, hosts: &mut Hosts) -> Donor {
        let donor = self.known.remove(id.position());
        hosts.remove_donor(donor.host, id);
        self.owing.retain(|it| *it != id);
        for name in donor.names() {
            let namesakes = self.by_name.get_mut(name).expect("it was listed");
            namesakes.retain(|it| *it != id);
            if namesakes.is_empty() {
                self.by_name.remove(name);
            }
        }
        donor
    }

    /// The donor that has this place now. It may not be the one that had it before.
    pub(crate) fn get(&self, id: DonorId) -> Option<&Donor> {
        self.known.get(id.position())
    }

    /// Those whose segment has this name or address, or either of those with a port added.
    pub(crate) fn named(&self, name: &str) -> &[DonorId] {
        self.by_name.get(name).map_or(&[], |it| it)
    }

    /// Those that make up the segment with just this name or address.
    pub(crate) fn of_segment(&self, name: &str) -> SmallVec<[DonorId; 4]> {
        let is_part =
            |it: &Donor| !it.is_expelled() && (it.site.name == name || it.site.address == name);
        let named = self.named(name).iter().copied();
        named.filter(|&it| is_part(&self[it])).collect()
    }

    /// Those whose manifests may list a copy that the index has retired.
    pub(crate) fn owing_forgets(&mut self) -> Vec<DonorId> {
        self.owing
            .retain(|it| self.known[it.position()].stream.owes_forgets());
        self.owing.clone()
    }

    pub(crate) fn is_forget_owed(&self, key_hash: u64) -> bool {
        (self.owing.iter()).any(|&it| self[it].stream.owes_forget_of(key_hash))
    }

    /// The connected donor that joined with this id.
    pub(crate) fn connected_as(&self, donor: u64) -> Option<DonorId> {
        self.by_id.get(&donor).copied()
    }

    /// Whether a process that had started by `time` has ended, since another has taken its id or
    /// its address and has been alive after that.
    pub(crate) fn has_successor(&self, process: &DonorIdentity, time: Duration) -> bool {
        let is_later = |it: &Donor| it.has_answered && it.joined_at >= time;
        let has_its_address = |it: &Donor| {
            it.site.address == process.address
                && (it.site.incarnation != process.incarnation || it.former_id == process.donor)
        };
        let namesake = self.connected_as(process.donor).map(|it| &self[it]);
        let mut neighbours = self.named(&process.address).iter().map(|&it| &self[it]);
        namesake.is_some_and(|it| is_later(it) && !it.is(process))
            || neighbours.any(|it| is_later(it) && has_its_address(it))
    }

    pub(crate) fn of_session(&self, session: SessionId) -> Option<DonorId> {
        self.by_session.get(&session).copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.known.len()
    }

    pub(crate) fn connected(&self) -> usize {
        self.by_session.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (DonorId, &Donor)> {
        let donors = self.known.iter();
        donors.map(|(at, donor)| (DonorId(at as u32), donor))
    }

    pub(crate) fn readable(&self) -> impl Iterator<Item = &Donor> + Clone {
        let donors = self.known.iter().map(|(_, donor)| donor);
        donors.filter(|donor| donor.is_readable())
    }

    pub(crate) fn matching(&self, test: impl Fn(&Donor) -> bool) -> Vec<DonorId> {
        let matching = self.iter().filter(|(_, donor)| test(donor));
        matching.map(|(id, _)| id).collect()
    }

    /// The stream of a connected donor, to give it orders for the event in hand.
    pub(crate) fn stream(&mut self, id: DonorId) -> &mut OrderStream {
        if !self[id].stream.has_unsent() {
            self.ordered.push(id);
        }
        &mut self[id].stream
    }

    /// Has the donor's manifest follow the index, now or when the donor returns.
    pub(crate) fn order(&mut self, id: DonorId, order: PendingOrder) {
        match self[id].state {
            JoinState::Expelled => {}
            JoinState::Absent => self[id].stream.note(order),
            _ => self.stream(id).order(order),
        }
    }

    pub(crate) fn commit(&mut self, id: DonorId, copy: Commit) {
        self.order(id, PendingOrder::Commit(copy.into()));
    }

    pub(crate) fn forget(&mut self, copy: &Replica, key_hash: u64) {
        self.forget_placement(copy.donor, copy.id, copy.is_on_disk(), key_hash);
    }

    pub(crate) fn forget_placement(
        &mut self,
        id: DonorId,
        placement: Id,
        is_on_disk: bool,
        key_hash: u64,
    ) {
        if self[id].is_expelled() {
            return self.left_behind.insert(key_hash);
        }
        let order = PendingOrder::Forget {
            placement,
            key_hash,
            is_on_disk,
        };
        if !self[id].stream.owes_forgets() && !self.owing.contains(&id) {
            self.owing.push(id);
        }
        self.order(id, order);
    }

    /// Frees `extents` once the donor has shut out the writer that had them.
    pub(crate) fn fence_then_free(&mut self, id: DonorId, token: Id, extents: Extents) {
        let stream = self.stream(id);
        stream.fence(token);
        stream.defer(AfterAck::Free(extents));
    }

    pub(crate) fn retry_moves(&mut self) {
        for (_, donor) in &mut self.known {
            donor.spill_candidates.retry_some();
        }
    }

    pub(crate) fn take_orders(&mut self, now: Duration, mut send: impl FnMut(SessionId, Orders)) {
        for id in self.ordered.drain(..) {
            let donor = &mut self.known[id.0 as usize];
            for mut orders in donor.stream.take_unsent() {
                orders.sent_at_micros = micros(now);
                send(donor.join.session, orders);
            }
        }
    }
}

impl ops::Index<DonorId> for Donors {
    type Output = Donor;

    fn index(&self, id: DonorId) -> &Donor {
        &self.known[id.0 as usize]
    }
}

impl ops::IndexMut<DonorId> for Donors {
    fn index_mut(&mut self, id: DonorId) -> &mut Donor {
        &mut self.known[id.0 as usize]
    }
}
