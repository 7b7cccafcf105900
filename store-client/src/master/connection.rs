//! One connection to the master, with many calls in flight on it.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{
    Call, ClientInfo, ConnectionError, FromMaster, Heartbeat, Ping, Receiver, Reply, Sender,
    ToMaster, Welcome, dial_leader,
};
use tokio::sync::{Notify, oneshot};
use transfer_engine::Secret;
use transfer_engine::metadata::MasterAddress;

use crate::core::{HoldTiming, replies};
use crate::{Error, Result};

/// How long the release of a guard waits for a call to travel with. Alone it costs a fifth of a small get.
const RELEASE_DELAY: Duration = Duration::from_millis(1);

/// An id whose answers no call waits for.
const PING_CALL: u64 = u64::MAX;

pub(super) struct Connection {
    sender: Sender<ToMaster>,
    calls: Arc<Mutex<PendingCalls>>,
    has_unsent: Arc<Notify>,
    pub(super) welcome: Welcome,
}

#[derive(Default)]
struct PendingCalls {
    last_id: u64,
    unanswered: HashMap<u64, oneshot::Sender<Option<Reply>>>,
    is_closed: bool,
}

/// A call, and the guard or reservation that it takes. Dropping it releases that, answered or not.
pub(crate) struct CallHandle {
    connection: Arc<Connection>,
    pub(crate) hold: HoldTiming,
    is_answered: bool,
    held: Option<Held>,
}

#[derive(Clone, Copy)]
enum Held {
    Guard,
    Reservation,
    /// That of a published put whose seals have landed.
    Seals,
}

impl Connection {
    /// Connects to the master that leads. The future serves the connection, and shows `on_frame` each
    /// frame or part of one. It ends with the connection, or as soon as another master leads.
    pub(super) async fn dial<H: Fn(Option<&Reply>) + Send>(
        master: &MasterAddress,
        secret: Option<&Secret>,
        caller: ClientInfo,
        on_frame: H,
    ) -> Result<(Self, impl Future<Output = ()> + Send + use<H>), ConnectionError> {
        let (sender, receiver, welcome, superseded) = dial_leader(master, secret, caller).await?;
        let calls = Arc::<Mutex<PendingCalls>>::default();
        let dispatch = Dispatcher(calls.clone()).run(receiver, on_frame);
        let has_unsent = Arc::<Notify>::default();
        let flush = flush_releases(sender.clone(), has_unsent.clone());
        let serve = async {
            tokio::select! {
                () = dispatch => {}
                () = flush => {}
                () = superseded => tracing::debug!("another master leads now"),
            }
        };
        let connection = Self {
            sender,
            calls,
            has_unsent,
            welcome,
        };
        Ok((connection, serve))
    }

    pub(super) fn is_open(&self) -> bool {
        !self.calls.lock().is_closed
    }

    pub(super) fn ping(&self, ping: Ping) {
        let message = ToMaster::new(PING_CALL, Call::Ping(ping));
        self.sender.send(&message).expect("a ping fits a frame");
    }

    /// Sends `heartbeat`, and returns the time until the next.
    pub(super) fn send_heartbeat(&self, heartbeat: Heartbeat) -> Duration {
        let message = ToMaster::one_way(Call::Heartbeat(heartbeat));
        self.sender.send(&message).expect("a name fits a frame");
        self.welcome.heartbeat_interval()
    }

    fn close(&self) {
        self.calls.lock().is_closed = true;
        self.sender.close();
    }

    /// Gives `message` an id, sends it, and waits for its answer; `None` if the connection ends, or
    /// the master no longer leads.
    pub(super) async fn call(
        self: &Arc<Self>,
        now: Duration,
        message: &mut ToMaster,
    ) -> Result<Option<(Reply, CallHandle)>> {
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
        let mut handle = CallHandle {
            connection: self.clone(),
            hold: HoldTiming::new(now, message.id, &self.welcome),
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
        handle.is_answered = true;
        if !matches!(&reply, Some(Reply::Located(it)) if !it.sites.is_empty()) {
            handle.held = None;
        }
        let reply = replies::accepted(reply)?;
        if reply.is_none() {
            self.close();
        }
        Ok(reply.map(|reply| (reply, handle)))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.sender.flush();
        self.sender.close();
    }
}

impl CallHandle {
    pub(super) fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }

    pub(crate) fn renew(&self) {
        self.queue(Call::Renew);
        self.connection.sender.flush();
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Leaves the hold to a later call, which ends it instead of a release.
    pub(crate) fn pass_on(&mut self) {
        self.held = None;
    }

    /// Ends the reservation of a published put whose seals have all landed.
    pub(crate) fn end_sealed(mut self) {
        self.held = Some(Held::Seals);
    }

    fn queue(&self, verb: fn(store_protocol::CallRef) -> Call) {
        let call = self.hold.call;
        let message = ToMaster::one_way(verb(store_protocol::CallRef { call }));
        self.connection
            .sender
            .queue(&message)
            .expect("an id fits a frame");
    }
}

impl Drop for CallHandle {
    fn drop(&mut self) {
        if !self.is_answered {
            self.connection
                .calls
                .lock()
                .unanswered
                .remove(&self.hold.call);
        }
        if let Some(held) = self.held {
            self.queue(match held {
                Held::Seals => Call::Sealed,
                Held::Guard | Held::Reservation => Call::Release,
            });
            match held {
                Held::Reservation => self.connection.sender.flush(),
                Held::Guard | Held::Seals => self.connection.has_unsent.notify_one(),
            }
        }
    }
}

async fn flush_releases(sender: Sender<ToMaster>, has_unsent: Arc<Notify>) {
    loop {
        has_unsent.notified().await;
        tokio::time::sleep(RELEASE_DELAY).await;
        sender.flush();
    }
}

/// Hands answers to their calls. However it ends, even with its runtime, it fails those left.
struct Dispatcher(Arc<Mutex<PendingCalls>>);

impl Dispatcher {
    async fn run(self, mut receiver: Receiver<FromMaster>, on_frame: impl Fn(Option<&Reply>)) {
        loop {
            let message = match receiver.next_or_part().await {
                Ok(message) => message,
                Err(error) => return tracing::debug!(%error, "the master's connection ended"),
            };
            on_frame(message.as_ref().and_then(|it| it.reply.as_ref()));
            let Some(FromMaster { id, reply }) = message else {
                continue;
            };
            let answer = self.0.lock().unanswered.remove(&id);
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
