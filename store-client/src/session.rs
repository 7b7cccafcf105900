//! One connection to the master, with many calls in flight on it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{
    Call, Caller, ConnectionError, FromMaster, Heartbeat, Hold, Reason, Receiver, Reply, Sender,
    ToMaster, UsageQuery,
};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};
use transfer_engine::Secret;
use transfer_engine::metadata::{self, MasterAddress};

use crate::{Error, Result};

/// Keeps a master with absurd timers from making this client spin.
const SHORTEST_RENEWAL: Duration = Duration::from_millis(1);

/// A donor's silence below this says more about the machines' load than about the donor.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(1);

/// How long the release of a guard waits for a call to travel with. Alone it costs a fifth of a small get.
const RELEASE_DELAY: Duration = Duration::from_millis(1);

/// An id whose answers no call waits for.
const PING_CALL: u64 = u64::MAX;

pub(crate) struct Session {
    sender: Sender<ToMaster>,
    calls: Arc<Mutex<Calls>>,
    has_unsent: Arc<Notify>,
    renewal: Duration,
    patience: Duration,
    heartbeat_interval: Duration,
    knows_terms: bool,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    unanswered: HashMap<u64, oneshot::Sender<Option<Reply>>>,
    answers: u64,
    is_closed: bool,
}

/// A call, and the guard or reservation that it takes. Dropping it releases that, answered or not.
pub(crate) struct Ticket {
    session: Arc<Session>,
    id: u64,
    /// When the call was sent, which is when its hold is taken to begin.
    sent_at: Instant,
    is_answered: bool,
    held: Option<Held>,
}

#[derive(Clone, Copy)]
enum Held {
    Guard,
    Reservation,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Election(#[from] metadata::Error),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error("another master took over during the handshake")]
    Superseded,
}

impl DialError {
    /// Whether dialling again would end the same way.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Connection(error) => error.is_permanent(),
            Self::Election(error) => error.is_permanent(),
            Self::Superseded => false,
        }
    }
}

impl Session {
    /// Connects to the master that leads. The connection ends as soon as another does.
    pub(crate) async fn dial(
        master: &MasterAddress,
        secret: Option<&Secret>,
        caller: Caller,
        runtime: &Handle,
    ) -> Result<Self, DialError> {
        let leader = master.resolve().await?;
        let mut superseded = Box::pin({
            let (master, leader) = (master.clone(), leader.clone());
            async move { master.superseded(&leader).await }
        });
        let (sender, receiver, welcome) = tokio::select! {
            connection = store_protocol::dial(&leader, secret, caller) => connection?,
            () = &mut superseded => return Err(DialError::Superseded),
        };
        let calls = Arc::<Mutex<Calls>>::default();
        let dispatch = Dispatcher(calls.clone()).run(receiver);
        let has_unsent = Arc::<Notify>::default();
        let flush = flush_stragglers(sender.clone(), has_unsent.clone());
        runtime.spawn(async {
            tokio::select! {
                () = dispatch => {}
                () = flush => {}
                () = superseded => tracing::debug!("another master leads now"),
            }
        });
        Ok(Self {
            sender,
            calls,
            has_unsent,
            renewal: Duration::from_micros(welcome.renew_micros).max(SHORTEST_RENEWAL),
            patience: Duration::from_micros(welcome.guard_micros).max(SHORTEST_PATIENCE),
            heartbeat_interval: welcome.heartbeat_interval(),
            knows_terms: welcome.knows_terms,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.calls.lock().is_closed
    }

    /// How many answers have arrived, which tells a slow call from a dead connection.
    pub(crate) fn answers(&self) -> u64 {
        self.calls.lock().answers
    }

    /// Has a live master add to the [`answers`](Self::answers).
    pub(crate) fn ping(&self) {
        let message = ToMaster::new(PING_CALL, Call::Usage(UsageQuery {}));
        self.sender.send(&message).expect("a query fits a frame");
    }

    /// Sends `heartbeat`, and returns the time until the next.
    pub(crate) fn beat(&self, heartbeat: Heartbeat) -> Duration {
        let message = ToMaster::one_way(Call::Heartbeat(heartbeat));
        self.sender.send(&message).expect("a name fits a frame");
        self.heartbeat_interval
    }

    pub(crate) fn close(&self) {
        self.calls.lock().is_closed = true;
        self.sender.close();
    }

    /// Gives `message` an id, sends it, and waits for its answer; `None` if the connection ends, or
    /// the master no longer leads.
    pub(crate) async fn call(
        self: &Arc<Self>,
        message: &mut ToMaster,
    ) -> Result<Option<(Reply, Ticket)>> {
        if !self.knows_terms
            && matches!(&message.call, Some(Call::PutStart(it)) if it.terms.is_some())
        {
            let reason = "it would ignore this put's options; upgrade the master".into();
            return Err(Error::Refused { reason });
        }
        let (answer, answered) = oneshot::channel();
        {
            let mut calls = self.calls.lock();
            if calls.is_closed {
                return Ok(None);
            }
            calls.last_id += 1;
            message.id = calls.last_id;
            calls.unanswered.insert(message.id, answer);
        }
        let mut ticket = Ticket {
            session: self.clone(),
            id: message.id,
            sent_at: Instant::now(),
            is_answered: false,
            held: match message.call {
                Some(Call::Lookup(_) | Call::AwaitLookup(_)) => Some(Held::Guard),
                Some(Call::PutStart(_)) => Some(Held::Reservation),
                _ => None,
            },
        };
        self.sender
            .send(message)
            .map_err(|_| Error::BatchTooLarge)?;

        let Ok(reply) = answered.await else {
            return Ok(None);
        };
        ticket.is_answered = true;
        if !matches!(&reply, Some(Reply::Located(it)) if !it.sites.is_empty()) {
            ticket.held = None;
        }
        match reply {
            Some(Reply::Refusal(refusal)) if refusal.reason() == Reason::NotLeader => {
                self.close();
                Ok(None)
            }
            Some(Reply::Refusal(refusal)) => Err(Error::from_refusal(&refusal)),
            Some(reply) => Ok(Some((reply, ticket))),
            None => Err(Error::misfit_answer()),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.sender.flush();
        self.sender.close();
    }
}

impl Ticket {
    /// The time since the call was sent.
    pub(crate) fn age(&self) -> Duration {
        self.sent_at.elapsed()
    }

    /// How long a donor may be silent before a transfer moves on: as long as the master waits.
    pub(crate) fn patience(&self) -> Duration {
        self.session.patience
    }

    pub(crate) fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session)
    }

    /// Runs `work`, renewing the hold for as long as that takes.
    pub(crate) async fn hold_during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let mut renewed_at = self.sent_at;
        loop {
            if let Ok(output) = timeout_at(renewed_at + self.session.renewal, &mut work).await {
                return output;
            }
            renewed_at = Instant::now();
            self.queue(Call::Renew);
            self.session.sender.flush();
        }
    }

    /// The call's connection and id, for the one later call that ends its hold instead of a release.
    pub(crate) fn into_parts(mut self) -> (Arc<Session>, u64) {
        self.held = None;
        (self.session.clone(), self.id)
    }

    fn queue(&self, verb: fn(Hold) -> Call) {
        let message = ToMaster::one_way(verb(Hold { call: self.id }));
        self.session
            .sender
            .queue(&message)
            .expect("an id fits a frame");
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.is_answered {
            self.session.calls.lock().unanswered.remove(&self.id);
        }
        if let Some(held) = self.held {
            self.queue(Call::Release);
            match held {
                Held::Reservation => self.session.sender.flush(),
                Held::Guard => self.session.has_unsent.notify_one(),
            }
        }
    }
}

async fn flush_stragglers(sender: Sender<ToMaster>, has_unsent: Arc<Notify>) {
    loop {
        has_unsent.notified().await;
        tokio::time::sleep(RELEASE_DELAY).await;
        sender.flush();
    }
}

/// Hands answers to their calls. However it ends, even with its runtime, it fails those left.
struct Dispatcher(Arc<Mutex<Calls>>);

impl Dispatcher {
    async fn run(self, mut receiver: Receiver<FromMaster>) {
        loop {
            let FromMaster { id, reply } = match receiver.next().await {
                Ok(message) => message,
                Err(error) => return tracing::debug!(%error, "the master's connection ended"),
            };
            let answer = {
                let mut calls = self.0.lock();
                calls.answers += 1;
                calls.unanswered.remove(&id)
            };
            if let Some(answer) = answer {
                // A caller that has just gone away has released what the reply grants.
                let _ = answer.send(reply);
            }
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let mut calls = self.0.lock();
        calls.is_closed = true;
        calls.unanswered.clear();
    }
}
