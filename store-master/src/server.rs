//! The sockets and the clock around the [`Core`].

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use store_protocol::{ConnectionError, FromMaster, Reason, Reply, Sender, Welcome, micros};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::MissedTickBehavior;

use crate::core::{Core, Event, Output, SessionId};
use crate::{Config, Error};

/// Clients and donors connected at once. Further connections are closed as they arrive.
const MAX_CONNECTIONS: usize = 1 << 16;

/// The pause after a failed accept, which usually means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A running master. Dropping it stops it, as [`shutdown`](Self::shutdown) does, without waiting.
#[derive(Debug)]
pub struct Master {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Master {
    /// Listens on exactly `address` (`host:port`, where port 0 picks a free one) and serves on the
    /// current runtime.
    pub async fn start(address: &str, config: Config) -> Result<Self, Error> {
        config.validate()?;
        let cannot_listen = |cause| Error::Listen {
            address: address.into(),
            cause,
        };
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(Arc::new(Server::new(config)).run(listener, stopped));
        Ok(Self {
            address,
            stop,
            task,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes the listener and every connection. The index is lost.
    pub async fn shutdown(self) {
        drop(self.stop);
        if let Err(error) = self.task.await {
            tracing::error!(%error, "the master ended abnormally");
        }
    }
}

struct Server {
    started: Instant,
    tick: Duration,
    welcome: Welcome,
    state: Mutex<State>,
}

struct State {
    core: Core,
    senders: HashMap<SessionId, Sender<FromMaster>>,
}

impl Server {
    fn new(config: Config) -> Self {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            started: Instant::now(),
            tick: config.tick(),
            welcome: Welcome {
                guard_micros: micros(config.guard),
                renew_micros: micros(config.renewal()),
                silence_micros: micros(config.donor_timeout),
                ..Welcome::default()
            },
            state: Mutex::new(State {
                core: Core::new(config, micros(clock) + 1),
                senders: HashMap::new(),
            }),
        }
    }

    async fn run(self: Arc<Self>, listener: TcpListener, mut stopped: oneshot::Receiver<()>) {
        let mut ticks = tokio::time::interval(self.tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut connections = JoinSet::new();
        let mut session = SessionId(0);
        te_metrics::store::record_queue_pairs([]);
        loop {
            tokio::select! {
                _ = &mut stopped => break,
                _ = ticks.tick() => self.tick(),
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
        te_metrics::store::record_queue_pairs([]);
    }

    fn tick(&self) {
        self.handle(Event::Tick);
        let (usage, queue_pairs) = {
            let core = &mut self.state.lock().core;
            (core.usage(), core.take_queue_pairs())
        };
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
        let State { core, senders } = &mut *state;
        for output in core.handle(self.started.elapsed(), event) {
            match output {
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
            }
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
