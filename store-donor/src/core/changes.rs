//! The core's passage to the successor of its donor.

use std::time::Duration;

use store_protocol::{Commit, Id, micros};

use super::Core;
use super::witness::Witness;

/// All that outlasts a connection to the master, with the next changes to the manifest.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Changes {
    #[prost(message, repeated, tag = "1")]
    copies: Vec<Commit>,
    #[prost(message, repeated, tag = "2")]
    forgotten: Vec<Id>,
    /// Whether the manifest has no further changes for now.
    #[prost(bool, tag = "3")]
    is_current: bool,
    #[prost(uint64, tag = "4")]
    start_count: u64,
    #[prost(uint64, tag = "5")]
    joins: u64,
    #[prost(fixed64, tag = "6")]
    seen_epoch: u64,
    #[prost(uint64, tag = "7")]
    guarded_micros: u64,
    #[prost(message, required, tag = "8")]
    revision: Id,
}

impl Core {
    /// An empty core, into which to [import](Self::import) that of the engine `predecessor`.
    pub(crate) fn succeeding(predecessor: u64) -> Self {
        Self {
            predecessor,
            ..Self::default()
        }
    }

    pub(crate) fn start_export(&mut self) {
        self.manifest.start_export();
    }

    pub(crate) fn end_export(&mut self) {
        self.manifest.end_export();
    }

    /// `None` if the manifest has been wiped since the export started.
    pub(crate) fn export(&mut self, now: Duration) -> Option<Changes> {
        let (page, forgotten) = self.manifest.export(now)?;
        Some(Changes {
            copies: page.copies,
            forgotten,
            is_current: page.is_last,
            start_count: self.start_count,
            joins: self.joins,
            seen_epoch: self.seen_epoch,
            guarded_micros: micros(self.guarded_for(now)),
            revision: self.witness.revision(),
        })
    }

    /// Says whether it now equals the other core, as that was at the export.
    pub(crate) fn import(&mut self, now: Duration, state: Changes) -> bool {
        for placement in state.forgotten {
            self.manifest.forget(placement);
        }
        for copy in state.copies {
            self.manifest.commit(copy, now);
        }
        self.start_count = state.start_count;
        self.joins = state.joins;
        self.witness = Witness::knowing(state.revision);
        self.seen_epoch = state.seen_epoch;
        self.guarded_until = now + Duration::from_micros(state.guarded_micros);
        state.is_current
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::{Join, Orders};

    use super::*;

    #[test]
    fn a_successor_joins_as_its_predecessor_would_and_keeps_its_promise() {
        let secs = Duration::from_secs;
        let mut old = Core::default();
        old.join(secs(0), Join::default());
        let orders = Orders {
            sequence: 1,
            fence_below: Some(Id {
                epoch: 7,
                serial: 1,
            }),
            commits: vec![Commit::default()],
            ..Orders::default()
        };
        old.obey(secs(100), secs(3), orders).unwrap();

        let mut new = Core::succeeding(42);
        old.start_export();
        assert!(new.import(secs(5), old.export(secs(101)).unwrap()));
        assert_eq!(new.usage(), old.usage());
        let expected = Join {
            predecessor: 42,
            ..old.join(secs(102), Join::default())
        };
        assert_eq!(expected.guarded_micros, 1_000_000);
        assert_eq!(new.join(secs(6), Join::default()), expected);
    }
}
