//! The sockets and the clock around the [`Core`].

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;
use store_protocol::{
    Call, ConnectionError, FromMaster, Reason, Reply, Sender, ToMaster, Welcome, micros,
};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::Config;
use crate::core::{Core, Event, Output, Records, SessionId};

/// Clients and donors connected at once. Further connections are closed as they arrive.
const MAX_CONNECTIONS: usize = 1 << 16;

/// The pause after a failed accept, which usually means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The calls of the master's own process come under this, and connections under those after it.
const OWN_SESSION: SessionId = SessionId(0);

pub(crate) struct Server {
    started: Instant,
    tick: Duration,
    welcome: Welcome,
    chores: Notify,
    state: Mutex<State>,
}

struct State {
    core: Core,
    senders: HashMap<SessionId, Sender<FromMaster>>,
    /// The unanswered calls of [`OWN_SESSION`], each under its position plus one.
    own_calls: Slab<oneshot::Sender<Reply>>,
}

impl Server {
    pub(crate) fn new(config: Config) -> Self {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let core = Core::new(config, micros(clock) + 1, Records::None, Duration::MAX);
        Self {
            started: Instant::now(),
            tick: core.tick(),
            welcome: core.welcome(),
            chores: Notify::new(),
            state: Mutex::new(State {
                core,
                senders: HashMap::new(),
                own_calls: Slab::new(),
            }),
        }
    }

    pub(crate) async fn run(
        self: Arc<Self>,
        listener: TcpListener,
        mut stopped: oneshot::Receiver<()>,
    ) {
        let mut ticks = tokio::time::interval(self.tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut connections = JoinSet::new();
        let mut session = OWN_SESSION;
        te_metrics::store::record_queue_pairs([]);
        loop {
            tokio::select! {
                _ = &mut stopped => break,
                _ = ticks.tick() => self.tick(),
                () = self.chores.notified() => {
                    self.handle(Event::Chore);
                    tokio::task::yield_now().await;
                }
                Some(ended) = connections.join_next() => {
                    // A panic may have left the index half changed; no answer beats a wrong one.
                    if let Err(error) = ended {
                        tracing::error!(%error, "the master stops");
                        break;
                    }
                }
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) if connections.len() < MAX_CONNECTIONS => {
                        session.0 += 1;
                        connections.spawn(self.clone().serve(session, stream, peer));
                    }
                    Ok((_, peer)) => tracing::warn!(%peer, "refused: too many connections"),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
        connections.shutdown().await;
        self.state.lock().core.take_tally().publish();
        te_metrics::store::record_queue_pairs([]);
        te_metrics::store::record_segments([]);
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Core) -> T) -> T {
        look(&self.state.lock().core)
    }

    /// Makes a call as a client would.
    pub(crate) fn call(&self, call: Call) -> oneshot::Receiver<Reply> {
        let (answer, answered) = oneshot::channel();
        let id = self.state.lock().own_calls.insert(answer) as u64 + 1;
        self.handle(Event::Received(OWN_SESSION, ToMaster::new(id, call)));
        answered
    }

    fn tick(&self) {
        self.handle(Event::Tick);
        let mut state = self.state.lock();
        let core = &mut state.core;
        let (usage, segments, soft_pins) = (core.usage(), core.segments(), core.soft_pins());
        let (tally, queue_pairs) = (core.take_tally(), core.take_queue_pairs());
        drop(state);

        tally.publish();
        let segments = segments.into_iter();
        te_metrics::store::record_segments(segments.map(|it| (it.name, it.used, it.capacity)));
        te_metrics::store::record_soft_pins(soft_pins);
        te_metrics::store::record_usage(usage.objects, usage.used_bytes, usage.capacity_bytes);
        if let Some(by_client) = queue_pairs {
            te_metrics::store::record_queue_pairs(by_client);
        }
    }

    async fn serve(self: Arc<Self>, session: SessionId, stream: TcpStream, peer: SocketAddr) {
        let (sender, mut receiver) = match store_protocol::accept(stream, self.welcome).await {
            Ok(halves) => halves,
            // Port probes connect and hang up.
            Err(ConnectionError::Closed) => return,
            Err(error) => return tracing::warn!(%peer, %error, "turned a connection away"),
        };
        self.state.lock().senders.insert(session, sender);
        let error = loop {
            match receiver.next().await {
                Ok(message) => self.handle(Event::Received(session, message)),
                Err(error) => break error,
            }
        };
        tracing::debug!(%peer, %error, "a connection ended");
        self.state.lock().senders.remove(&session);
        self.handle(Event::Closed(session));
    }

    /// Messages are queued under the lock, which fixes their order, and written outside it.
    fn handle(&self, event: Event) {
        let mut queued = SmallVec::<[_; 4]>::new();
        let mut state = self.state.lock();
        let State {
            core,
            senders,
            own_calls,
        } = &mut *state;
        for output in core.handle(self.started.elapsed(), event) {
            match output {
                Output::Send(OWN_SESSION, FromMaster { id, reply }) => {
                    if let Some((answer, reply)) = own_calls.try_remove(id as usize - 1).zip(reply)
                    {
                        // The caller may have stopped waiting.
                        let _ = answer.send(reply);
                    }
                }
                Output::Send(session, message) => {
                    if let Some(sender) = senders.get(&session) {
                        queue(sender, &message);
                        queued.push(sender.clone());
                    }
                }
                Output::Close(session) => senders.get(&session).into_iter().for_each(Sender::close),
                Output::Evicted { objects, bytes } => {
                    te_metrics::store::record_evictions(objects, bytes);
                }
                Output::Save(_) | Output::Deposed => {}
            }
        }
        if core.has_chores() {
            self.chores.notify_one();
        }
        drop(state);
        queued.iter().for_each(Sender::flush);
    }
}

fn queue(sender: &Sender<FromMaster>, message: &FromMaster) {
    let Err(error) = sender.queue(message) else {
        return;
    };
    let refusal = Reply::refusal(Reason::OverLimit, format!("{error}; use smaller batches"));
    // A donor's stream cannot go on with an order missing.
    let is_order = matches!(message.reply, Some(Reply::Orders(_)));
    if is_order || sender.queue(&FromMaster::new(message.id, refusal)).is_err() {
        sender.close();
    }
}
