//! A read on one host, which the reader copies from its mapping of the donor's memory.

use super::Piece;
use crate::world::{Input, Node, World};
use crate::{Checked, Seen};

impl World {
    pub(super) fn continue_mapped_read(&mut self, reader: Node, unread: Piece) {
        let delay = self.latency();
        self.tell(reader, delay, Input::Mapped(unread));
    }

    /// Copies some of what is unread. The donor need not run, but it must still be there.
    pub(crate) fn read_mapped(&mut self, reader: Node, Piece(id, unread): Piece) -> Checked {
        let transfer = &self.engines.transfers[id];
        let donor = Node::Donor(transfer.engine);
        if transfer.has_ended {
            return Ok(());
        }
        let has_died = self.engines.has_lost_target(id);
        if has_died || !self.engines.is_lent(id) {
            self.coverage[Seen::DonorKilledMidMappedRead] +=
                u64::from(has_died && unread.start > 0);
            self.report_end(reader, id);
            return Ok(());
        }

        let offsets = self.front_of(unread.clone());
        let rest = offsets.end..unread.end;
        self.trace(format_args!("bytes {offsets:?} of transfer {id} are read"));
        self.coverage[Seen::MappedReadOfFrozenDonor] +=
            u64::from(!self.stalled_for(donor).is_zero());
        self.engines.transfers[id].outstanding = rest.len();
        self.engines.copy(Piece(id, offsets))?;
        if rest.is_empty() {
            self.coverage.count(Seen::MappedRead);
            self.report_end(reader, id);
        } else {
            self.continue_mapped_read(reader, Piece(id, rest));
            self.inject_fault_mid_copy(reader, id);
        }
        Ok(())
    }
}
