//! The round of the roster that is being saved, and what waits for rounds.

use std::collections::VecDeque;
use std::time::Duration;

use store_protocol::Amendment;

use crate::core::inflight::Continuation;

#[derive(Default)]
pub(crate) struct Rounds {
    pub(crate) has_storage: bool,
    pub(crate) saving: Option<Amendment>,
    /// The latest round that has been saved and sent.
    pub(crate) published: u64,
    /// How much more may be appended to the saved roster.
    pub(crate) room_bytes: usize,
    pub(crate) waiting: VecDeque<RoundWaiter>,
    /// Whether some of those may be done waiting.
    pub(crate) has_advanced: bool,
}

pub(crate) struct RoundWaiter {
    pub(crate) round: u64,
    /// Whether it waits even for witnesses that are out of reach.
    pub(crate) is_strict: bool,
    pub(crate) since: Duration,
    pub(crate) then: Continuation,
}
