//! A connection's messages, between the core's lock and the socket.

use parking_lot::Mutex;
use store_protocol::{FromMaster, Reason, Reply, Sender};

/// A message takes its place in the stream under the core's lock, and is encoded outside it.
pub(crate) struct Outbox {
    sender: Sender<FromMaster>,
    unsent: Mutex<Vec<FromMaster>>,
    /// The messages in hand. Whoever has this writes, so they cannot pass each other.
    sending: Mutex<Vec<FromMaster>>,
}

impl Outbox {
    pub(crate) fn new(sender: Sender<FromMaster>) -> Self {
        Self {
            sender,
            unsent: Mutex::default(),
            sending: Mutex::default(),
        }
    }

    pub(crate) fn push(&self, message: FromMaster) {
        self.unsent.lock().push(message);
    }

    /// Encodes and writes all that has been pushed.
    pub(crate) fn flush(&self) {
        let mut sending = self.sending.lock();
        std::mem::swap(&mut *sending, &mut self.unsent.lock());
        sending.iter().for_each(|message| self.encode(message));
        self.sender.flush();
        sending.clear();
    }

    pub(crate) fn close(&self) {
        self.sender.close();
    }

    fn encode(&self, message: &FromMaster) {
        let Err(error) = self.sender.queue(message) else {
            return;
        };
        let refusal = Reply::refusal(Reason::OverLimit, format!("{error}; use smaller batches"));
        let refusal = FromMaster::new(message.id, refusal);
        // A donor's stream cannot go on with an order missing.
        let is_order = matches!(message.reply, Some(Reply::Orders(_)));
        if is_order || self.sender.queue(&refusal).is_err() {
            self.close();
        }
    }
}
