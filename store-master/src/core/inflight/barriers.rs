//! Work that waits until donors have carried out their orders.

use slab::Slab;
use smallvec::SmallVec;
use store_protocol::{Id, Reply, SweepMark, fingerprint};

use crate::core::donors::{AfterAck, Donors};
use crate::core::ids::{BarrierId, CallId, DonorId, Slot};
use crate::core::objects::{Hashed, Item, Tenants, status_of};

#[derive(Default)]
pub(crate) struct Barriers {
    raised: Slab<Barrier>,
}

struct Barrier {
    donors_left: usize,
    then: Continuation,
}

/// What follows a barrier.
pub(crate) enum Continuation {
    Reply(CallId, Reply),
    /// Answer a write, once this round of the roster binds, which has what absent donors missed of it.
    Confirm(Box<Write>, u64),
    /// Tell this put's writer where to write.
    Announce(CallId),
    /// Make these objects visible, and answer the call that ended their put, which may be an upsert.
    Publish(CallId, Vec<Item>, bool),
    /// Put the donor that made this join on the roster.
    Enrol(CallId),
    /// Let the round that did so reach that donor.
    Introduce(CallId, u64),
    /// Let it take puts.
    Admit(CallId, u64),
    /// Take this guarded object out of the memory of this donor, now that another has it.
    Offload(Slot, DonorId),
    /// Tell the handover of the donor that asked to leave that its new copies are listed.
    HandedOver(CallId),
    /// Go on with this task, whose copy on this donor is listed.
    Listed(Id, DonorId),
}

impl Barriers {
    /// Waits for the orders given to `awaited` so far. With none awaited, hands `then` back.
    /// `syncing` must also make their forgets durable.
    pub(crate) fn raise(
        &mut self,
        donors: &mut Donors,
        awaited: impl IntoIterator<Item = DonorId>,
        syncing: impl IntoIterator<Item = DonorId>,
        then: Continuation,
    ) -> Option<Continuation> {
        let syncing: SmallVec<[_; 4]> = syncing.into_iter().collect();
        let mut awaited: SmallVec<[_; 32]> = awaited.into_iter().collect();
        awaited.sort_unstable();
        awaited.dedup();
        if awaited.is_empty() && syncing.is_empty() {
            return Some(then);
        }
        let barrier = BarrierId(self.raised.insert(Barrier {
            donors_left: awaited.len() + syncing.len(),
            then,
        }));
        for donor in awaited {
            donors[donor].stream.defer(AfterAck::Pass(barrier));
        }
        for donor in syncing {
            donors.stream(donor).defer_until_synced(barrier);
        }
        None
    }

    pub(crate) fn continuation(&self, BarrierId(at): BarrierId) -> &Continuation {
        &self.raised[at].then
    }

    pub(crate) fn continuation_mut(&mut self, BarrierId(at): BarrierId) -> &mut Continuation {
        &mut self.raised[at].then
    }

    /// The objects whose commits are under way.
    pub(crate) fn unpublished(&self) -> impl Iterator<Item = &Item> {
        self.raised.iter().flat_map(|(_, it)| match &it.then {
            Continuation::Publish(_, items, _) => &items[..],
            _ => &[],
        })
    }

    /// Counts one donor as done, and gives the continuation if it was the last.
    pub(crate) fn pass(&mut self, BarrierId(at): BarrierId) -> Option<Continuation> {
        self.raised[at].donors_left -= 1;
        (self.raised[at].donors_left == 0).then(|| self.raised.remove(at).then)
    }
}

/// A write that has taken effect in the index.
pub(crate) struct Write {
    pub(crate) call: CallId,
    pub(crate) reply: Reply,
    pub(crate) keys: Vec<WrittenKey>,
    pub(crate) sweep: Option<SweepMark>,
    /// Whether it takes a value back, as a remove or an upsert does and a plain put does not.
    pub(crate) revokes: bool,
}

/// A key's hash in this master's index, and in every master's roster.
#[derive(Clone, Copy)]
pub(crate) struct WrittenKey {
    pub(crate) hash: u64,
    pub(crate) fingerprint: u64,
}

impl WrittenKey {
    pub(crate) fn new(Hashed { key, hash }: Hashed<'_>, tenants: &Tenants) -> Self {
        let fingerprint = fingerprint(tenants[key.tenant].name.wire_name(), key.bytes);
        Self { hash, fingerprint }
    }
}

impl Write {
    /// One that is answered with a status for each of `items`.
    pub(crate) fn of(call: CallId, items: &[Item], keys: Vec<WrittenKey>, revokes: bool) -> Self {
        Self {
            call,
            reply: Reply::Statuses(items.iter().map(status_of).collect()),
            revokes: revokes && !keys.is_empty(),
            keys,
            sweep: None,
        }
    }

    /// The fingerprints of its keys under which a donor has yet to forget a copy.
    pub(crate) fn owed_by(&self, donor: DonorId, donors: &Donors) -> impl Iterator<Item = u64> {
        let stream = &donors[donor].stream;
        let owed = self.keys.iter().filter(|it| stream.owes_forget_of(it.hash));
        owed.map(|it| it.fingerprint)
    }
}
