use store_protocol::Id;

/// The source of versions, placement ids and link tokens.
pub(super) struct Ids {
    next: Id,
}

impl Ids {
    pub(super) fn new(epoch: u64) -> Self {
        Self {
            next: Id { epoch, serial: 0 },
        }
    }

    pub(super) fn epoch(&self) -> u64 {
        self.next.epoch
    }

    /// An id above all that came before.
    pub(super) fn issue(&mut self) -> Id {
        self.next.serial += 1;
        self.next
    }
}
