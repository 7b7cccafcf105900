//! The names by which the parts of the core refer to each other, and the source of [`Id`]s.

use store_protocol::Id;

/// Names a connection. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// Names a call, and the guard or reservation that it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId {
    pub(crate) session: SessionId,
    pub(crate) id: u64,
}

impl CallId {
    /// Another call of the same connection.
    pub(crate) fn sibling(self, id: u64) -> Self {
        Self { id, ..self }
    }
}

/// An object's place in the index, reused once the object is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub(crate) u32);

/// A donor's place among the donors, reused once nothing refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DonorId(pub(crate) u32);

impl DonorId {
    pub(crate) fn position(self) -> usize {
        self.0 as usize
    }
}

/// A host's place among the hosts, reused once nothing runs there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HostId(pub(crate) usize);

#[derive(Clone, Copy)]
pub(crate) struct BarrierId(pub(crate) usize);

/// How far a master may move its epoch past an earlier master's: 17 s of the clock.
const MAX_EPOCH_STEP: u64 = 1 << 24;

/// The source of versions, placement ids and link tokens.
pub(crate) struct Ids {
    next: Id,
    /// The epochs that this master had before its present one.
    outgrown: Vec<u64>,
}

impl Ids {
    /// Starts at `clock`, or else past the epoch of a predecessor whose clock was ahead.
    pub(crate) fn new(clock: u64, predecessor: Option<u64>) -> Self {
        let epoch = match predecessor {
            Some(theirs) if theirs >= clock => step_past(theirs, clock),
            _ => clock,
        };
        Self {
            next: Id { epoch, serial: 0 },
            outgrown: Vec::new(),
        }
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.next.epoch
    }

    pub(crate) fn is_own(&self, epoch: u64) -> bool {
        epoch == self.epoch() || self.outgrown.contains(&epoch)
    }

    /// Takes a new epoch if another master's is ahead, and says whether it did.
    pub(crate) fn move_past(&mut self, theirs: u64) -> bool {
        let ours = self.epoch();
        if theirs > ours {
            self.outgrown.push(ours);
            self.next.epoch = step_past(theirs, ours);
        }
        theirs > ours
    }

    /// An id above all that came before.
    pub(crate) fn issue(&mut self) -> Id {
        self.next.serial += 1;
        self.next
    }
}

/// The step comes from the clock, lest two masters that hear of one epoch share the next.
fn step_past(epoch: u64, clock: u64) -> u64 {
    epoch.saturating_add(1 + clock % MAX_EPOCH_STEP)
}
