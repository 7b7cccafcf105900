//! One call's keys, and its place in the request that a server is working on.

use store_protocol::Status;

use crate::core::ids::{SessionId, Slot};
use crate::core::objects::{Item, TenantId};

/// What the index has under the keys of one call.
pub(crate) struct ResolvedKeys {
    pub(crate) session: SessionId,
    pub(crate) tenant: TenantId,
    pub(crate) items: Vec<Item>,
    pub(crate) hashes: Vec<u64>,
    /// How many keys come before the first that has no object.
    pub(crate) leading: usize,
    /// Whether the call is as long as one can be and has not stopped at a miss, so that its batch
    /// goes on in the next.
    pub(crate) is_cut: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallKind {
    Ask,
    /// It asks where objects lie, which says nothing of what the client puts next.
    Stat,
    Get,
    Put,
    Upsert,
    /// A put or an upsert that has had to wait, and was seen when it came.
    Retry,
}

/// A call's place in its request.
#[derive(Clone, Copy)]
pub(crate) struct CallPosition {
    pub(crate) role: Role,
    /// That of its first key in the prompt.
    pub(crate) depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Opening,
    /// A further batch of a lookup that has missed nothing so far.
    Further,
    /// It names keys again that have been computed since.
    SecondLook,
    /// The same, for keys that the lookup did not get to.
    BehindMiss,
}

impl ResolvedKeys {
    pub(crate) fn hits(&self) -> impl Iterator<Item = Slot> + Clone {
        self.items.iter().flatten().copied()
    }

    pub(crate) fn first(&self) -> Option<Slot> {
        self.items.first()?.ok()
    }

    /// The position and the hash of each key that is missing.
    pub(crate) fn misses(&self) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        let rest = self.leading..self.items.len();
        rest.filter(|&at| self.items[at] == Err(Status::NotFound))
            .map(|at| (at, self.hashes[at]))
    }
}
