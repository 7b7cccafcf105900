//! Work that waits until donors have carried out their orders.

use slab::Slab;
use smallvec::SmallVec;
use store_protocol::{Id, Reply};

use super::CallId;
use super::catalog::Item;
use super::donors::{DonorId, Donors};
use super::index::Slot;
use super::stream::Due;
use super::writes::Write;

#[derive(Default)]
pub(super) struct Barriers {
    raised: Slab<Barrier>,
}

#[derive(Clone, Copy)]
pub(super) struct BarrierId(usize);

struct Barrier {
    donors_left: usize,
    sequel: Continuation,
}

/// What follows a barrier.
pub(super) enum Continuation {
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
    /// Waits for the orders given to `awaited` so far. With none awaited, hands `sequel` back.
    /// `syncing` must also make their forgets durable.
    pub(super) fn raise(
        &mut self,
        donors: &mut Donors,
        awaited: impl IntoIterator<Item = DonorId>,
        syncing: impl IntoIterator<Item = DonorId>,
        sequel: Continuation,
    ) -> Option<Continuation> {
        let syncing: SmallVec<[_; 4]> = syncing.into_iter().collect();
        let mut awaited: SmallVec<[_; 32]> = awaited.into_iter().collect();
        awaited.sort_unstable();
        awaited.dedup();
        if awaited.is_empty() && syncing.is_empty() {
            return Some(sequel);
        }
        let barrier = BarrierId(self.raised.insert(Barrier {
            donors_left: awaited.len() + syncing.len(),
            sequel,
        }));
        for donor in awaited {
            donors[donor].stream.defer(Due::Pass(barrier));
        }
        for donor in syncing {
            donors.stream(donor).defer_until_synced(barrier);
        }
        None
    }

    pub(super) fn sequel(&self, BarrierId(at): BarrierId) -> &Continuation {
        &self.raised[at].sequel
    }

    pub(super) fn sequel_mut(&mut self, BarrierId(at): BarrierId) -> &mut Continuation {
        &mut self.raised[at].sequel
    }

    /// The objects whose commits are under way.
    pub(super) fn unpublished(&self) -> impl Iterator<Item = &Item> {
        self.raised.iter().flat_map(|(_, it)| match &it.sequel {
            Continuation::Publish(_, items, _) => &items[..],
            _ => &[],
        })
    }

    /// Counts one donor as done, and gives the sequel if it was the last.
    pub(super) fn pass(&mut self, BarrierId(at): BarrierId) -> Option<Continuation> {
        self.raised[at].donors_left -= 1;
        (self.raised[at].donors_left == 0).then(|| self.raised.remove(at).sequel)
    }
}
