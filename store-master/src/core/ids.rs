use store_protocol::Id;

/// How far a master may move its epoch past an earlier master's: 17 s of the clock.
const MAX_EPOCH_STEP: u64 = 1 << 24;

/// The source of versions, placement ids and link tokens.
pub(super) struct Ids {
    next: Id,
    /// The epochs that this master had before its present one.
    outgrown: Vec<u64>,
}

impl Ids {
    /// Starts at `clock`, or else past the epoch of a predecessor whose clock was ahead.
    pub(super) fn new(clock: u64, predecessor: Option<u64>) -> Self {
        let epoch = match predecessor {
            Some(theirs) if theirs >= clock => step_past(theirs, clock),
            _ => clock,
        };
        Self {
            next: Id { epoch, serial: 0 },
            outgrown: Vec::new(),
        }
    }

    pub(super) fn epoch(&self) -> u64 {
        self.next.epoch
    }

    pub(super) fn is_own(&self, epoch: u64) -> bool {
        epoch == self.epoch() || self.outgrown.contains(&epoch)
    }

    /// Takes a new epoch if another master's is ahead, and says whether it did.
    pub(super) fn move_past(&mut self, theirs: u64) -> bool {
        let ours = self.epoch();
        if theirs > ours {
            self.outgrown.push(ours);
            self.next.epoch = step_past(theirs, ours);
        }
        theirs > ours
    }

    /// An id above all that came before.
    pub(super) fn issue(&mut self) -> Id {
        self.next.serial += 1;
        self.next
    }
}

/// The step comes from the clock, lest two masters that hear of one epoch share the next.
fn step_past(epoch: u64, clock: u64) -> u64 {
    epoch.saturating_add(1 + clock % MAX_EPOCH_STEP)
}
