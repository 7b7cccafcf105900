//! The sockets and the clock around the [`Core`], for one term as the leader.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use metadata::Term;
use parking_lot::Mutex;
use smallvec::SmallVec;
use store_protocol::{
    Amendment, Call, ClientInfo, ConnectionError, DonorIdentity, Reason, Refusal, Reply, Tenant,
    ToMaster, Welcome, micros,
};
use te_net::Listener;
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::core::{Core, Event, Output, SessionId, StoredRoster};
use crate::keepalive::Keepalive;
use crate::metrics::MetricsPublisher;
use crate::outbox::Outbox;
use crate::{Config, probe};

pub(crate) struct Server {
    started: Instant,
    tick: Duration,
    sessions: AtomicU64,
    has_background_work: Notify,
    has_roster: Notify,
    has_probes: Notify,
    is_deposed: Notify,
    has_changes: watch::Sender<()>,
    keepalive: Keepalive,
    state: Mutex<State>,
}

struct State {
    core: Core,
    /// The end of the lease, counted from the server's start, or zero once the term is over.
    leads_until: Duration,
    /// What the core has put out since the lease ended, which only a renewal lets out.
    withheld: Vec<Output>,
    unsaved: Option<Amendment>,
    unprobed: Vec<DonorIdentity>,
    /// The core's changes for which subscribers have been woken.
    signalled_changes: u64,
    outboxes: HashMap<SessionId, Arc<Outbox>>,
    /// The unanswered call of each [`LocalSession`].
    local_calls: HashMap<SessionId, oneshot::Sender<Reply>>,
}

/// A session of the master's own process, which makes one call at a time.
pub(crate) struct LocalSession {
    server: Arc<Server>,
    session: SessionId,
}

impl LocalSession {
    /// Makes a call as a client would. No answer comes once the term is over.
    pub(crate) fn call(&self, call: Call) -> oneshot::Receiver<Reply> {
        let (answer, answered) = oneshot::channel();
        let mut state = self.server.state.lock();
        if !state.leads_until.is_zero() {
            state.local_calls.insert(self.session, answer);
        }
        drop(state);
        let message = ToMaster::new(1, call);
        self.server.handle(Event::Received(self.session, message));
        answered
    }
}

impl Drop for LocalSession {
    fn drop(&mut self) {
        self.server.state.lock().local_calls.remove(&self.session);
        self.server.handle(Event::Closed(self.session));
    }
}

/// Why a server ended.
pub(crate) enum TermEnd {
    Stopped,
    Deposed,
}

impl Server {
    /// With no end to its lease, it leads for good.
    pub(crate) fn new(config: Config, stored: StoredRoster, lease_end: Option<Instant>) -> Self {
        let started = Instant::now();
        let leads_until = lease_end.map_or(Duration::MAX, |end| end.duration_since(started));
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let core = Core::new(config, micros(clock) + 1, stored, end_of_term(leads_until));
        Self {
            started,
            tick: core.tick(),
            sessions: AtomicU64::new(0),
            has_background_work: Notify::new(),
            has_roster: Notify::new(),
            has_probes: Notify::new(),
            is_deposed: Notify::new(),
            has_changes: watch::Sender::new(()),
            keepalive: Keepalive::start(),
            state: Mutex::new(State {
                core,
                leads_until,
                withheld: Vec::new(),
                unsaved: None,
                unprobed: Vec::new(),
                signalled_changes: 0,
                outboxes: HashMap::new(),
                local_calls: HashMap::new(),
            }),
        }
    }

    /// Serves until `end` or the end of its lease, and returns with every connection closed.
    pub(crate) async fn run(
        self: &Arc<Self>,
        listener: &Listener,
        end: impl Future<Output = TermEnd>,
    ) -> TermEnd {
        let mut end = pin!(end);
        let mut ticks = tokio::time::interval(self.tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut connections = JoinSet::new();
        let mut probes = JoinSet::new();
        let mut publisher = MetricsPublisher::begin_term();
        let ending = loop {
            tokio::select! {
                ending = &mut end => break ending,
                () = self.is_deposed.notified() => break TermEnd::Deposed,
                _ = ticks.tick() => self.tick(&mut publisher),
                () = self.has_background_work.notified() => {
                    self.handle(Event::Background);
                    tokio::task::yield_now().await;
                }
                () = self.has_probes.notified() => {
                    for donor in std::mem::take(&mut self.state.lock().unprobed) {
                        probes.spawn(probe::find_dead(donor));
                    }
                }
                Some(probed) = probes.join_next() => {
                    if let Ok(Some(dead)) = probed {
                        self.handle(Event::Refused(dead));
                    }
                }
                Some(ended) = connections.join_next() => {
                    // A panic may have left the index half changed; no answer beats a wrong one.
                    if let Err(error) = ended {
                        tracing::error!(%error, "the master stops");
                        break TermEnd::Stopped;
                    }
                }
                (stream, peer) = listener.accept() => {
                    connections.spawn(self.clone().serve(stream, peer));
                }
            }
        };
        self.state.lock().leads_until = Duration::ZERO;
        connections.shutdown().await;
        self.end_term(publisher);
        ending
    }

    /// Goes by the clock, since a master that was frozen has yet to learn that its term is over.
    pub(crate) fn leads(&self) -> bool {
        self.state.lock().leads_until > self.started.elapsed()
    }

    pub(crate) fn extend_lease(&self, end: Instant) {
        let mut state = self.state.lock();
        if self.started.elapsed() < end_of_term(state.leads_until) {
            state.leads_until = end.duration_since(self.started);
        }
        let until = end_of_term(state.leads_until);
        drop(state);
        self.handle(Event::Leads { until });
    }

    /// The next one comes only after an [`Event::RosterSaved`].
    pub(crate) async fn roster_to_save(&self) -> Amendment {
        loop {
            if let Some(roster) = self.state.lock().unsaved.take() {
                return roster;
            }
            self.has_roster.notified().await;
        }
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Core) -> T) -> T {
        look(&self.state.lock().core)
    }

    pub(crate) fn watch_changes(&self) -> watch::Receiver<()> {
        self.has_changes.subscribe()
    }

    pub(crate) fn local_session(self: Arc<Self>, tenant: &Tenant) -> Option<LocalSession> {
        let session = self.next_session();
        self.open(session, &ClientInfo::new(tenant, "")).ok()?;
        Some(LocalSession {
            server: self,
            session,
        })
    }

    fn next_session(&self) -> SessionId {
        SessionId(self.sessions.fetch_add(1, Ordering::Relaxed))
    }

    fn open(&self, session: SessionId, caller: &ClientInfo) -> Result<Welcome, Refusal> {
        self.state.lock().core.open(session, caller)
    }

    fn tick(&self, publisher: &mut MetricsPublisher) {
        let garbage = self.state.lock().core.take_garbage();
        if let Some(garbage) = garbage {
            tokio::task::spawn_blocking(|| drop(garbage));
        }
        self.handle(Event::Tick);
        let snapshot = publisher.read(&mut self.state.lock().core);
        publisher.publish(snapshot);
    }

    fn end_term(&self, publisher: MetricsPublisher) {
        self.keepalive.forget_all();
        let mut state = self.state.lock();
        state.outboxes.clear();
        state.local_calls.clear();
        publisher.end_term(&mut state.core);
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, peer: te_net::Caller) {
        let session = self.next_session();
        // A welcome would tell a client that its outage is over.
        let overdue = "this master cannot renew its leader lease";
        let admit = |caller| match self.leads() {
            true => self.open(session, &caller),
            false => Err(Refusal::new(Reason::NotLeader, overdue)),
        };
        let accepted = store_protocol::accept(stream, &peer, admit);
        let (sender, mut receiver) = match accepted.await {
            Ok(halves) => halves,
            // Port probes connect and hang up, and a denial has been logged.
            Err(ConnectionError::Closed | ConnectionError::Denied(_)) => return,
            Err(error) => return tracing::warn!(%peer, %error, "turned a connection away"),
        };
        let outbox = Arc::new(Outbox::new(sender.clone()));
        self.state.lock().outboxes.insert(session, outbox);
        let error = loop {
            match receiver.next().await {
                Ok(message) => {
                    if let Some(Call::Ping(ping)) = message.call {
                        self.keepalive.hear(session, &sender, ping);
                    }
                    self.handle(Event::Received(session, message));
                }
                Err(error) => break error,
            }
        };
        tracing::debug!(%peer, %error, "a connection ended");
        self.keepalive.forget(session);
        self.state.lock().outboxes.remove(&session);
        self.handle(Event::Closed(session));
    }

    /// Messages are queued under the lock, which fixes their order, and encoded outside it.
    pub(crate) fn handle(&self, event: Event) {
        let mut queued = SmallVec::<[_; 4]>::new();
        let mut state = self.state.lock();
        let State {
            core,
            leads_until,
            withheld,
            unsaved,
            unprobed,
            signalled_changes,
            outboxes,
            local_calls,
        } = &mut *state;
        let outputs = core.handle(self.started.elapsed(), event);
        // The event may have outlasted the lease, or the process been frozen in the middle of it.
        let now = self.started.elapsed();
        if now >= end_of_term(*leads_until) {
            return self.is_deposed.notify_one();
        }
        if now >= *leads_until {
            return withheld.extend(outputs);
        }
        for output in withheld.drain(..).chain(outputs) {
            match output {
                Output::Send(session, message) => {
                    if let Some(outbox) = outboxes.get(&session) {
                        outbox.push(message);
                        queued.push(outbox.clone());
                    } else if let Some((answer, reply)) =
                        local_calls.remove(&session).zip(message.reply)
                    {
                        // The caller may have stopped waiting.
                        let _ = answer.send(reply);
                    }
                }
                Output::Close(session) => {
                    outboxes.get(&session).into_iter().for_each(|it| it.close())
                }
                Output::Evicted { objects, bytes } => {
                    te_metrics::store::record_evictions(objects, bytes);
                }
                Output::Probe(donor) => {
                    unprobed.push(donor);
                    self.has_probes.notify_one();
                }
                Output::Save(amendment) => {
                    *unsaved = Some(*amendment);
                    self.has_roster.notify_one();
                }
                Output::Deposed => self.is_deposed.notify_one(),
            }
        }
        if core.has_background_work() {
            self.has_background_work.notify_one();
        }
        let has_changes = std::mem::replace(signalled_changes, core.changes()) < core.changes();
        drop(state);
        queued.iter().for_each(|it| it.flush());
        if has_changes {
            self.has_changes.send_replace(());
        }
    }
}

fn end_of_term(leads_until: Duration) -> Duration {
    match leads_until.is_zero() {
        true => Duration::ZERO,
        false => leads_until.saturating_add(Term::GRACE),
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::UsageQuery;

    use super::*;
    use crate::master::RPC_PORT;

    fn leased_until(end: Instant) -> Arc<Server> {
        Server::new(Config::default(), StoredRoster::Blank, Some(end)).into()
    }

    #[test]
    fn a_renewal_that_comes_after_the_end_of_the_term_revives_nothing() {
        let later = Instant::now() + Duration::from_secs(3600);
        for (lease_end, leads) in [(later, true), (Instant::now(), false)] {
            let server = leased_until(lease_end);
            server.extend_lease(later);
            let session = server.clone().local_session(&Tenant::default()).unwrap();
            let answer = session.call(Call::Usage(UsageQuery {})).try_recv();
            assert_eq!((server.leads(), answer.is_ok()), (leads, leads));
        }
    }

    #[test]
    fn an_answer_waits_for_a_late_renewal() {
        let later = Instant::now() + Duration::from_secs(3600);
        let server = leased_until(later);
        let session = server.clone().local_session(&Tenant::default()).unwrap();
        server.extend_lease(Instant::now());
        let mut answer = session.call(Call::Usage(UsageQuery {}));
        assert!(!server.leads() && answer.try_recv().is_err());
        server.extend_lease(later);
        assert!(server.leads() && answer.try_recv().is_ok());
    }

    #[tokio::test]
    async fn nobody_is_welcomed_while_the_lease_is_overdue() {
        let later = Instant::now() + Duration::from_secs(3600);
        let server = leased_until(later);
        let listener = Listener::bind(RPC_PORT, "127.0.0.1:0", Default::default());
        let listener = listener.await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let dial = async || {
            let dialled =
                store_protocol::dial(&address, None, ClientInfo::new(&Tenant::default(), ""));
            let served = async {
                let (stream, peer) = listener.accept().await;
                tokio::spawn(server.clone().serve(stream, peer));
            };
            tokio::join!(dialled, served).0.map(drop)
        };
        server.extend_lease(Instant::now());
        assert!(!dial().await.unwrap_err().is_permanent());
        server.extend_lease(later);
        dial().await.unwrap();
    }
}
