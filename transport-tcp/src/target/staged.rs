//! Serving frames for memory that a socket cannot touch, through a [`Stage`].
//!
//! One copy runs at a time in each direction. The socket's buffer covers that pause.

use std::{
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tracing::warn;
use transport_core::{
    Error, Operation, Result,
    copy::{DeviceQueue, Stage},
};

use super::{fenceable::FenceableConnection, offers::Offer};

type Copying = Pin<Box<dyn Future<Output = Result<Stage>> + Send>>;

/// A stage that is being filled with ranges, or copied.
pub(super) struct Staged {
    operation: Operation,
    /// A fence waits for this, and so for the copy.
    fenceable: Option<Arc<FenceableConnection>>,
    /// Unregistering waits for these.
    offers: Vec<Arc<Offer>>,
    state: State,
}

enum State {
    Idle,
    Filling(Stage),
    Copying(Copying),
}

impl Staged {
    pub(super) fn new(operation: Operation, fenceable: Option<Arc<FenceableConnection>>) -> Self {
        Self {
            operation,
            fenceable,
            offers: Vec::new(),
            state: State::Idle,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    pub(super) fn holds_revoked(&self) -> bool {
        self.offers.iter().any(|offer| offer.is_revoked())
    }

    /// The room that is left in the stage, which is taken from `queue` if there is none yet.
    pub(super) fn spare(&mut self, queue: &'static DeviceQueue) -> io::Result<&mut [u8]> {
        if self.is_idle() {
            self.state = State::Filling(Stage::new(queue).map_err(failed)?);
        }
        match &mut self.state {
            State::Filling(stage) => Ok(stage.spare()),
            _ => Ok(&mut []),
        }
    }

    /// Has the first `len` bytes of the [spare](Self::spare) room stand for those at `addr`.
    pub(super) fn push(&mut self, offer: &Arc<Offer>, addr: u64, len: usize) {
        let State::Filling(stage) = &mut self.state else {
            unreachable!("there was no spare room");
        };
        // SAFETY: the copy holds the offer, for which unregistering waits.
        unsafe { stage.push(&offer.region, addr, len) };
        self.offers.push(offer.clone());
        if stage.spare().is_empty() {
            self.flush();
        }
    }

    /// Starts the copy of what has been pushed.
    pub(super) fn flush(&mut self) {
        self.state = match mem::replace(&mut self.state, State::Idle) {
            State::Filling(stage) => {
                let retained = (self.offers.clone(), self.fenceable.clone());
                State::Copying(Box::pin(stage.copy(self.operation, retained)))
            }
            other => other,
        };
    }

    /// Is ready once no copy is running, with the stage if one has just ended.
    pub(super) fn poll_copied(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Stage>>> {
        let State::Copying(copying) = &mut self.state else {
            return Poll::Ready(Ok(None));
        };
        let copied = ready!(copying.as_mut().poll(cx));
        self.state = State::Idle;
        self.offers.clear();
        Poll::Ready(copied.map(Some).map_err(failed))
    }
}

/// The protocol has no reply for this, so the connection ends with the frame unanswered.
fn failed(error: Error) -> io::Error {
    warn!(%error, "cannot serve a peer from device memory");
    io::Error::other(error)
}
