//! Work that waits until donors have carried out their orders.

use slab::Slab;
use smallvec::SmallVec;
use store_protocol::Reply;

use super::CallId;
use super::catalog::Item;
use super::donors::{DonorId, Donors};

#[derive(Default)]
pub(super) struct Barriers {
    raised: Slab<Barrier>,
}

#[derive(Clone, Copy)]
pub(super) struct BarrierId(usize);

struct Barrier {
    donors_left: usize,
    sequel: Sequel,
}

/// What follows a barrier.
pub(super) enum Sequel {
    Reply(CallId, Reply),
    /// Tell this put's writer where to write.
    Announce(CallId),
    /// Make these objects visible, and answer the call that ended their put.
    Publish {
        call: CallId,
        items: Vec<Item>,
        replaces: bool,
    },
}

impl Barriers {
    /// Waits for the orders given to `awaited` so far. With none awaited, hands `sequel` back.
    pub(super) fn raise(
        &mut self,
        donors: &mut Donors,
        awaited: impl IntoIterator<Item = DonorId>,
        sequel: Sequel,
    ) -> Option<Sequel> {
        let mut awaited: SmallVec<[_; 32]> = awaited.into_iter().collect();
        awaited.sort_unstable();
        awaited.dedup();
        if awaited.is_empty() {
            return Some(sequel);
        }
        let barrier = BarrierId(self.raised.insert(Barrier {
            donors_left: awaited.len(),
            sequel,
        }));
        for donor in awaited {
            donors[donor].block(barrier);
        }
        None
    }

    /// Counts one donor as done, and gives the sequel if it was the last.
    pub(super) fn pass(&mut self, BarrierId(at): BarrierId) -> Option<Sequel> {
        self.raised[at].donors_left -= 1;
        (self.raised[at].donors_left == 0).then(|| self.raised.remove(at).sequel)
    }
}
