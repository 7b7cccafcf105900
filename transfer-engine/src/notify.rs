use std::{collections::VecDeque, pin::pin};

use parking_lot::Mutex;

const MAX_NOTIFIES: usize = 1 << 16;
const MAX_BYTES: usize = 64 << 20;

/// A short message from a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notify {
    /// Whatever the sender chose, often a request id.
    pub name: String,
    /// The message.
    pub message: String,
}

impl Notify {
    fn len(&self) -> usize {
        self.name.len() + self.message.len()
    }
}

/// The notifies that the application has not collected.
#[derive(Debug, Default)]
pub(crate) struct NotifyQueue {
    queue: Mutex<Queue>,
    arrival: tokio::sync::Notify,
}

#[derive(Debug, Default)]
struct Queue {
    notifies: VecDeque<Notify>,
    bytes: usize,
}

impl NotifyQueue {
    /// Returns whether there was room.
    pub(crate) fn deliver(&self, notify: Notify) -> bool {
        let mut queue = self.queue.lock();
        let has_room =
            queue.notifies.len() < MAX_NOTIFIES && queue.bytes + notify.len() <= MAX_BYTES;
        if has_room {
            queue.bytes += notify.len();
            queue.notifies.push_back(notify);
            self.arrival.notify_waiters();
        }
        has_room
    }

    pub(crate) fn take_all(&self) -> Vec<Notify> {
        std::mem::take(&mut *self.queue.lock()).notifies.into()
    }

    pub(crate) async fn next(&self) -> Notify {
        loop {
            let arrival = pin!(self.arrival.notified());
            if let Some(notify) = self.pop() {
                return notify;
            }
            arrival.await;
        }
    }

    fn pop(&self) -> Option<Notify> {
        let mut queue = self.queue.lock();
        let notify = queue.notifies.pop_front()?;
        queue.bytes -= notify.len();
        Some(notify)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_refuses_until_it_is_emptied() {
        let queue = NotifyQueue::default();
        let notify = |len| Notify {
            name: String::new(),
            message: "x".repeat(len),
        };
        assert!(queue.deliver(notify(MAX_BYTES)));
        assert!(!queue.deliver(notify(1)));
        assert_eq!(queue.take_all().len(), 1);
        assert!((0..MAX_NOTIFIES).all(|_| queue.deliver(notify(1))));
        assert!(!queue.deliver(notify(0)));
    }
}
