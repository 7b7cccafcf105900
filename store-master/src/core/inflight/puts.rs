//! The puts that wait for room, or have reserved it.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::{Id, PutStart};

use super::expiring::Expiring;
use crate::core::catalog::PutSeals;
use crate::core::ids::{CallId, SessionId};
use crate::core::objects::Item;

/// The puts that have started and not ended.
pub(crate) struct Puts {
    /// Those that hold nothing yet, oldest first.
    pub(crate) waiting: VecDeque<WaitingPut>,
    pub(crate) reserved: Expiring<Reservation>,
    /// Each writer keeps its token, and so its connections to the donors, until that is fenced.
    pub(crate) tokens: HashMap<SessionId, Id>,
}

pub(crate) struct WaitingPut {
    pub(crate) call: CallId,
    pub(crate) start: PutStart,
    /// The least room on one donor that could let it go on. `None` if it waits for other writers.
    pub(crate) needed_bytes: Option<u64>,
}

pub(crate) struct Reservation {
    pub(crate) items: Vec<Item>,
    /// Set once the writer has been told where to write.
    pub(crate) token: Option<Id>,
    pub(crate) replaces: bool,
    /// One of its keys may have had a value, if only on donors that are away.
    pub(crate) supersedes: bool,
    /// Set if its donors have been told of its copies. Those that have gone since are left out.
    pub(crate) seals: Option<PutSeals>,
    /// Its objects have been published, and it holds only its seals.
    pub(crate) is_published: bool,
}

impl Puts {
    pub(crate) fn new(reservation: Duration) -> Self {
        Self {
            waiting: VecDeque::new(),
            reserved: Expiring::new(reservation),
            tokens: HashMap::new(),
        }
    }

    pub(crate) fn renew(&mut self, put: CallId, now: Duration) {
        self.reserved.renew(put, now);
    }

    /// Whether its writer has been told where to write, if it has a reservation.
    pub(crate) fn is_announced(&mut self, put: CallId) -> Option<bool> {
        Some(self.reserved.get_mut(put)?.token.is_some())
    }

    /// Gives every writer a new token for its next put.
    pub(crate) fn retire_tokens(&mut self) {
        self.tokens.clear();
    }

    pub(crate) fn retire_token(&mut self, session: SessionId, token: Option<Id>) {
        if self.tokens.get(&session) == token.as_ref() {
            self.tokens.remove(&session);
        }
    }
}
