//! No event evicts much more than it makes room for.

use store_protocol::Orders;

use super::{Oracle, WriteId};
use crate::election::Term;
use crate::scenario::LONGEST_VALUE;
use crate::{Checked, Violation};

/// The most that `copies` of a value may evict: its own length, and all but a byte of one victim
/// that was longer than need be.
pub(super) fn allowance_for(len: u64, copies: u32) -> u64 {
    (len + LONGEST_VALUE - 1) * u64::from(copies)
}

/// What the copies that `orders` start may evict.
pub(super) fn allowance_in(orders: &Orders) -> u64 {
    let fetched = orders.fetches.iter().map(|it| it.len);
    let lens = fetched.chain(orders.loads.iter().map(|it| it.len));
    lens.map(|len| allowance_for(len, 1)).sum()
}

impl Oracle {
    /// Judges one event that `evicted` some writes from memory, and ordered copies with an
    /// `allowance`. A put that is unanswered may have been given its room in any event.
    pub(super) fn check_evictions(
        &mut self,
        term: Term,
        evicted: &[WriteId],
        allowance: u64,
    ) -> Checked {
        let puts = self.pending.values().filter(|it| it.term == term);
        let allowance = allowance + puts.map(|it| it.allowance).sum::<u64>();
        if evicted.is_empty() {
            return Ok(());
        }
        let allowance = allowance + self.held_allowances.remove(&term).unwrap_or(0);
        // Room within a quota may come free on another donor than the one that the put is given.
        let allowance = allowance * (1 + u64::from(self.has_quotas));
        // A group goes together, however little room is wanted.
        let writes = evicted
            .iter()
            .map(|&id| &self.writes[id])
            .filter(|it| !it.is_grouped);
        let bytes: u64 = writes.map(|it| it.len as u64).sum();
        match bytes <= allowance || self.may_trim {
            true => Ok(()),
            false => Err(Violation::Wasteful(format!(
                "{bytes} bytes, where {allowance} would do"
            ))),
        }
    }
}
