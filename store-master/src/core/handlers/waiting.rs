//! The puts that cannot start yet, and what has them tried again.

use store_protocol::{PutStart, Reason};

use crate::core::Core;
use crate::core::ids::CallId;
use crate::core::inflight::WaitingPut;
use crate::core::objects::Phase;
use crate::core::space::footprint;

/// Puts that wait for room at once.
const MAX_WAITING: usize = 1 << 14;

/// The waiting puts that one event tries in vain before it leaves the rest to the next tick.
const MAX_VAIN_RETRIES: usize = 32;

impl Core {
    pub(super) fn wait_to_put(&mut self, call: CallId, start: PutStart) {
        if self.puts.waiting.len() == MAX_WAITING {
            return self.refuse(
                call,
                Reason::OverLimit,
                "too many puts are waiting for room",
            );
        }
        self.puts.waiting.push_back(WaitingPut {
            call,
            needed_bytes: self.needed_bytes(call, &start),
            start,
        });
    }

    /// Tries the oldest waiting puts again, and as many more as can go on.
    pub(super) fn resume_puts(&mut self) {
        self.retry_puts(MAX_VAIN_RETRIES, |_| true);
    }

    /// The same for those that `room_bytes` on one donor can help.
    pub(super) fn resume_puts_within(&mut self, room_bytes: u64) {
        let fits = |put: &WaitingPut| put.needed_bytes.is_some_and(|it| it <= room_bytes);
        self.retry_puts(MAX_VAIN_RETRIES, fits);
    }

    /// Tries every waiting put again, lest one be stuck behind others that wait for something else.
    pub(super) fn resume_all_puts(&mut self) {
        self.retry_puts(MAX_WAITING, |_| true);
    }

    fn retry_puts(&mut self, max_in_vain: usize, may_go_on: impl Fn(&WaitingPut) -> bool) {
        if !self.puts.waiting.iter().any(&may_go_on) {
            return;
        }
        let (mut untried, mut passed) = (std::mem::take(&mut self.puts.waiting), 0);
        while self.puts.waiting.len() - passed < max_in_vain
            && let Some(put) = untried.pop_front()
        {
            if may_go_on(&put) {
                self.start_put(put.call, put.start, true);
            } else {
                self.puts.waiting.push_back(put);
                passed += 1;
            }
        }
        let older = std::mem::replace(&mut self.puts.waiting, untried);
        for put in older.into_iter().rev() {
            self.puts.waiting.push_front(put);
        }
    }

    fn needed_bytes(&self, call: CallId, start: &PutStart) -> Option<u64> {
        let (index, tenant) = (&self.catalog.index, self.tenant_of(call.session));
        // These may wait for the readers of one object, or for room anywhere in a quota.
        let takes_any =
            start.params.as_ref().is_some_and(|it| it.replace) || self.catalog.tenants.has_quotas();
        let mut least = None;
        for (key, &len) in start.keys.iter().zip(&start.lens) {
            let bytes = if takes_any { 0 } else { footprint(len) };
            if least.is_none_or(|it| bytes < it)
                && index.find(tenant.key(key), Phase::Writing).is_none()
            {
                least = Some(bytes);
            }
        }
        least
    }
}
