//! The donors that the master knows, and what they owe.

use std::ops;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use store_protocol::{DonorIdentity, Id, Join, Orders, micros};

use super::allocator::Extents;
use super::barriers::BarrierId;
use super::donor::{Donor, Stage};
use super::hashes::Filter;
use super::hosts::Hosts;
use super::index::Replica;
use super::stream::{Due, ID_BYTES, PendingOrder, Stream};
use super::{CallId, SessionId};

#[derive(Default)]
pub(super) struct Donors {
    known: Slab<Donor>,
    by_session: HashMap<SessionId, DonorId>,
    /// The connected ones, by their own id.
    by_id: HashMap<u64, DonorId>,
    /// Those that may have unsent orders.
    ordered: Vec<DonorId>,
    /// Those that may owe forgets.
    owing: Vec<DonorId>,
    /// The keys that expelled donors may still hold.
    pub(super) left_behind: Filter,
    /// Whether one has become readable or stopped being so, since the feed last cleared this.
    pub(super) has_readability_changed: bool,
    /// Under each name by which a put may prefer them.
    by_name: HashMap<String, SmallVec<[DonorId; 1]>>,
}

/// A donor's place among the [`Donors`], reused once nothing refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DonorId(u32);

impl DonorId {
    pub(super) fn position(self) -> usize {
        self.0 as usize
    }
}

impl Donors {
    pub(super) fn insert(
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

    /// Every change of stage goes through here.
    pub(super) fn set_stage(&mut self, id: DonorId, stage: Stage) {
        let was_readable = self[id].is_readable();
        self[id].stage = stage;
        self.has_readability_changed |= self[id].is_readable() != was_readable;
    }

    /// Starts the donor's stream on the connection of `join`, with a fence below `floor`.
    pub(super) fn connect(&mut self, id: DonorId, join: CallId, floor: Id, now: Duration) {
        self.by_id.insert(self[id].site.donor, id);
        self.by_session.insert(join.session, id);
        self.ordered.push(id);
        let donor = &mut self[id];
        (donor.join, donor.joined_at, donor.has_answered) = (join, now, false);
        (donor.idle_ticks, donor.unsynced_ticks) = (0, 0);
        donor.stream.restart(floor);
    }

    /// Ends the donor's stream, and returns the barriers that were waiting for it.
    ///
    /// Space that awaited a fence is free at once, since the next stream starts with a wider one.
    pub(super) fn disconnect(&mut self, id: DonorId) -> Vec<BarrierId> {
        let (session, donor) = (self[id].join.session, self[id].site.donor);
        self.by_id.remove(&donor);
        self.by_session.remove(&session);
        self.ordered.retain(|&other| other != id);
        self.set_stage(id, Stage::Absent);
        let donor = &mut self[id];
        let due = donor.stream.interrupt();
        donor.settle(due)
    }

    /// Gives up the stream of a donor that has no connection.
    pub(super) fn expel(&mut self, id: DonorId) {
        self.set_stage(id, Stage::Expelled);
        for key_hash in std::mem::take(&mut self[id].stream).owed_keys() {
            self.left_behind.insert(key_hash);
        }
    }

    /// Takes out a donor that no copy refers to.
    pub(super) fn remove(&mut self, id: DonorId, hosts: &mut Hosts) {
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
    }

    /// The donor that has this place now. It may not be the one that had it before.
    pub(super) fn get(&self, id: DonorId) -> Option<&Donor> {
        self.known.get(id.position())
    }

    /// Those whose segment has this name or address, or either of those with a port added.
    pub(super) fn named(&self, name: &str) -> &[DonorId] {
        self.by_name.get(name).map_or(&[], |it| it)
    }

    /// Those that make up the segment with just this name or address.
    pub(super) fn of_segment(&self, name: &str) -> SmallVec<[DonorId; 4]> {
        let is_part = |it: &Donor| {
            !it.is_expelled()
                && [&it.site.name, &it.site.address]
                    .iter()
                    .any(|it| *it == name)
        };
        self.named(name)
            .iter()
            .copied()
            .filter(|&it| is_part(&self[it]))
            .collect()
    }

    /// Those whose manifests may list a copy that the index has retired.
    pub(super) fn owing_forgets(&mut self) -> Vec<DonorId> {
        self.owing
            .retain(|it| self.known[it.position()].stream.owes_forgets());
        self.owing.clone()
    }

    pub(super) fn is_forget_owed(&self, key_hash: u64) -> bool {
        (self.owing.iter()).any(|&it| self[it].stream.owes_forget_of(key_hash))
    }

    /// The connected donor that joined with this id.
    pub(super) fn connected_as(&self, donor: u64) -> Option<DonorId> {
        self.by_id.get(&donor).copied()
    }

    /// Whether a process that had started by `time` has ended, since another has taken its id or
    /// its address and has been alive after that.
    pub(super) fn has_successor(&self, process: &DonorIdentity, time: Duration) -> bool {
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

    pub(super) fn of_session(&self, session: SessionId) -> Option<DonorId> {
        self.by_session.get(&session).copied()
    }

    pub(super) fn len(&self) -> usize {
        self.known.len()
    }

    pub(super) fn connected(&self) -> usize {
        self.by_session.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (DonorId, &Donor)> {
        let donors = self.known.iter();
        donors.map(|(at, donor)| (DonorId(at as u32), donor))
    }

    pub(super) fn readable(&self) -> impl Iterator<Item = &Donor> + Clone {
        let donors = self.known.iter().map(|(_, donor)| donor);
        donors.filter(|donor| donor.is_readable())
    }

    pub(super) fn matching(&self, test: impl Fn(&Donor) -> bool) -> Vec<DonorId> {
        let matching = self.iter().filter(|(_, donor)| test(donor));
        matching.map(|(id, _)| id).collect()
    }

    /// The stream of a connected donor, to give it orders for the event in hand.
    pub(super) fn stream(&mut self, id: DonorId) -> &mut Stream {
        if !self[id].stream.has_unsent() {
            self.ordered.push(id);
        }
        &mut self[id].stream
    }

    /// Has the donor's manifest follow the index, now or when the donor returns.
    pub(super) fn charge(&mut self, id: DonorId, order: PendingOrder) {
        match self[id].stage {
            Stage::Expelled => {}
            Stage::Absent => self[id].stream.note(order),
            _ => self.stream(id).charge(order),
        }
    }

    pub(super) fn forget(&mut self, copy: &Replica, key_hash: u64) {
        self.forget_placement(copy.donor, copy.id, copy.is_on_disk(), key_hash);
    }

    pub(super) fn forget_placement(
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
        self.charge(id, order);
    }

    /// Frees `extents` once the donor has shut out the writer that had them.
    pub(super) fn fence_then_free(&mut self, id: DonorId, token: Id, extents: Extents) {
        let stream = self.stream(id);
        let fences = &mut stream.orders(ID_BYTES).fences;
        if fences.last() != Some(&token) {
            fences.push(token);
        }
        stream.defer(Due::Free(extents));
    }

    pub(super) fn retry_moves(&mut self) {
        for (_, donor) in &mut self.known {
            donor.movable.retry_some();
        }
    }

    pub(super) fn take_orders(&mut self, now: Duration, mut send: impl FnMut(SessionId, Orders)) {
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
