//! Lanes that have stopped, until their NIC has reported on everything that was posted.
//!
//! Destroying a queue pair also makes the NIC let go, but can take seconds when a cable is out.
//! Flushing it takes no time, so its slices can move to another path at once.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use crate::{
    device::Completion,
    lane::{Cause, Lane, LaneId},
};

/// After this a lane is sent back unflushed, and its slices wait for it to be destroyed.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

/// With nobody waiting at the other end, the lane is dropped, its queue pair first.
pub(crate) type LaneReturn = oneshot::Sender<(Lane, Cause)>;

#[derive(Debug, Default)]
pub(crate) struct Drain(HashMap<LaneId, Draining>);

#[derive(Debug)]
struct Draining {
    lane: Lane,
    cause: Cause,
    back: LaneReturn,
    deadline: Instant,
}

impl Drain {
    pub(crate) fn add(&mut self, mut lane: Lane, cause: Cause, back: LaneReturn, now: Instant) {
        if lane.has_let_go() || lane.flush().is_err() {
            let _ = back.send((lane, cause));
            return;
        }
        let draining = Draining {
            lane,
            cause,
            back,
            deadline: now + FLUSH_TIMEOUT,
        };
        self.0.insert(draining.lane.id, draining);
    }

    pub(crate) fn complete(&mut self, completion: Completion) {
        if let Some(mut draining) = self.0.remove(&LaneId::of(&completion)) {
            draining.lane.note_flushed(completion.id);
            match draining.lane.has_let_go() {
                true => draining.send_back(),
                false => _ = self.0.insert(draining.lane.id, draining),
            }
        }
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        let overdue = self.0.extract_if(|_, draining| now >= draining.deadline);
        overdue.for_each(|(_, draining)| draining.send_back());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Draining {
    fn send_back(self) {
        let _ = self.back.send((self.lane, self.cause));
    }
}
