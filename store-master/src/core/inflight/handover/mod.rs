//! How far each leaving donor's objects have been saved.

mod destination;
mod queue;
mod throttle;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use store_protocol::Id;

pub(crate) use self::destination::{Destination, DestinationSearch};
pub(crate) use self::queue::{HandoverQueue, Priority};
pub(crate) use self::throttle::SpillThrottle;
use crate::core::ids::{CallId, DonorId, SessionId, Slot};
use crate::core::inflight::fetches::admits_another;

#[derive(Default)]
pub(crate) struct Handovers {
    /// They take their steps in turn.
    pub(crate) running: VecDeque<Handover>,
    pub(crate) throttle: SpillThrottle,
}

pub(crate) struct Handover {
    pub(crate) leaver: DonorId,
    pub(crate) leave: CallId,
    /// The next slot to look at, until the queue is complete.
    pub(crate) surveyed_to: Option<u32>,
    pub(crate) queue: HandoverQueue,
    pub(crate) search: DestinationSearch,
    /// The objects that are being fetched, and their bytes.
    pub(crate) awaited: BTreeMap<Slot, (Priority, u64)>,
    pub(crate) awaited_bytes: u64,
    /// The donors that have taken copies, and those of them that may not list them yet.
    pub(crate) receivers: BTreeSet<DonorId>,
    pub(crate) unconfirmed: BTreeSet<DonorId>,
    pub(crate) barriers: usize,
    pub(crate) paused_until: Duration,
}

impl Handovers {
    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// A donor's disk has failed to take `len` bytes that are still in its memory.
    pub(crate) fn save_again(&mut self, donor: DonorId, len: u64) {
        for handover in self.running.iter_mut().filter(|it| it.leaver == donor) {
            handover.search.note_unwritten(len);
            handover.queue.rewind();
        }
    }

    /// Goes on if the donor's flush is among what has `landed`.
    pub(crate) fn hear_of_flush(&mut self, donor: SessionId, landed: &[Id]) {
        if !self.throttle.end_flush(donor, landed) {
            return;
        }
        for handover in &mut self.running {
            handover.paused_until = Duration::ZERO;
            if handover.leave.session == donor {
                handover.search.end_disk_window();
            }
        }
    }
}

impl Handover {
    pub(crate) fn can_step(&self, now: Duration) -> bool {
        self.surveyed_to.is_some()
            || self.queue.peek().is_some()
                && self.paused_until <= now
                && admits_another(self.awaited.len(), self.awaited_bytes)
    }

    pub(crate) fn is_through(&self) -> bool {
        self.surveyed_to.is_none() && self.queue.peek().is_none() && self.awaited.is_empty()
    }

    pub(crate) fn await_fetch(&mut self, priority: Priority, bytes: u64) {
        let earlier = self.awaited.insert(priority.slot, (priority, bytes));
        if earlier.is_none() {
            self.awaited_bytes += bytes;
        }
    }
}
