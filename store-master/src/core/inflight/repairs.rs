//! How far the search for missing copies has come, and when it starts again.

use std::collections::VecDeque;
use std::time::Duration;

use crate::core::ids::Slot;

/// The pause after a pass that left something undone. It doubles while passes achieve nothing.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Repairs {
    /// The next slot of the pass under way.
    pub(crate) cursor: Option<u32>,
    pub(crate) next_pass_at: Option<Duration>,
    pub(crate) pause: Duration,
    /// The bytes that the rate still allows.
    pub(crate) credit: i64,
    /// The blocks of widely shared prefixes that are to get a further copy, ahead of any pass.
    pub(crate) shared: VecDeque<Slot>,
}

impl Repairs {
    /// Has another pass start as soon as it can.
    pub(crate) fn schedule(&mut self, now: Duration) {
        self.next_pass_at = Some(now);
        self.pause = Duration::ZERO;
    }

    pub(crate) fn retry(&mut self, now: Duration) {
        if self.next_pass_at.is_none() {
            self.pause = (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE);
            self.next_pass_at = Some(now + self.pause);
        }
    }
}
