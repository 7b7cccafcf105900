//! Runs a [`FailureDetector`]: it keeps a connection to the master, and tells calls when to give up.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use store_protocol::{Call, ClientInfo, Heartbeat, Reply, ToMaster};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use transfer_engine::Secret;
use transfer_engine::metadata::MasterAddress;

use super::connection::{CallHandle, Connection};
use crate::core::{CallKind, CallTimer, DetectorAction, Expiry, FailureDetector};
use crate::{Config, Error, Result};

/// Keeps a master that hangs up on every call from making this client spin.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// The time until the next heartbeat of a client that has no connection.
const IDLE_HEARTBEAT_PAUSE: Duration = Duration::from_secs(1);

/// The way to whichever master leads.
pub(crate) struct MasterClient {
    connector: Arc<Connector>,
    task: AbortOnDropHandle<()>,
}

struct Connector {
    address: MasterAddress,
    timeout: Duration,
    started: Instant,
    state: Mutex<State>,
    /// For the connector's task, and for the calls that could not be sent.
    wake_task: Notify,
    wake_calls: Notify,
}

struct State {
    detector: FailureDetector,
    /// The connection, or why there is none.
    connection: Result<Arc<Connection>, String>,
}

impl MasterClient {
    /// Dials on the current runtime, and waits for the first connection.
    pub(crate) async fn connect(
        address: &str,
        secret: Option<Secret>,
        caller: ClientInfo,
        config: &Config,
    ) -> Result<Self> {
        let connector = Arc::new(Connector {
            address: address.parse().map_err(Error::InvalidAddress)?,
            timeout: config.timeout,
            started: Instant::now(),
            state: Mutex::new(State {
                detector: FailureDetector::new(Duration::ZERO, config),
                connection: Err("it did not answer".into()),
            }),
            wake_task: Notify::new(),
            wake_calls: Notify::new(),
        });
        let task = tokio::spawn(connector.clone().run(secret, caller));
        let master = Self {
            connector,
            task: AbortOnDropHandle::new(task),
        };
        master.connection(&master.begin(CallKind::Contact)).await?;
        Ok(master)
    }

    pub(crate) fn address(&self) -> &MasterAddress {
        &self.connector.address
    }

    /// The time since the client's start.
    pub(crate) fn now(&self) -> Duration {
        self.connector.started.elapsed()
    }

    /// Sends a heartbeat, if there is a connection. Returns the time until the next.
    pub(crate) fn send_heartbeat(&self, heartbeat: impl FnOnce() -> Heartbeat) -> Duration {
        let current = |state: &mut State, _| state.connection.as_ref().ok().cloned();
        let connection = self.connector.with(current);
        connection.map_or(IDLE_HEARTBEAT_PAUSE, |it| it.send_heartbeat(heartbeat()))
    }

    /// Makes a call, again on a new connection if need be, for as long as the detector lets it wait.
    pub(crate) async fn call(&self, call: Call) -> Result<(Reply, CallHandle)> {
        let timer = self.begin(CallKind::of(&call));
        let mut message = ToMaster::new(0, call);
        loop {
            let connection = self.connection(&timer).await?;
            if let Some(answer) = self.attempt(&connection, &timer, &mut message).await? {
                return Ok(answer);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Ends a put. A reservation lives and dies with its connection.
    pub(crate) async fn end_put(
        &self,
        reservation: &CallHandle,
        end: Call,
    ) -> Result<(Reply, CallHandle)> {
        let timer = self.begin(CallKind::of(&end));
        let (connection, mut message) = (reservation.connection(), ToMaster::new(0, end));
        let answer = self.attempt(connection, &timer, &mut message).await?;
        answer.ok_or(Error::Lapsed)
    }

    /// Gives `None` if the connection ends first.
    async fn attempt(
        &self,
        connection: &Arc<Connection>,
        timer: &CallTimer,
        message: &mut ToMaster,
    ) -> Result<Option<(Reply, CallHandle)>> {
        tokio::select! {
            biased;
            answer = connection.call(self.now(), message) => answer,
            error = self.expiry(timer) => Err(error),
        }
    }

    fn begin(&self, kind: CallKind) -> CallTimer {
        self.connector
            .with(|state, now| state.detector.begin(now, kind))
    }

    /// The connection, once the call may be sent.
    async fn connection(&self, timer: &CallTimer) -> Result<Arc<Connection>> {
        let admitted = |state: &mut State, now| {
            let connection = state.connection.as_ref().ok().filter(|it| it.is_open());
            let is_admitted = state.detector.admits(now, timer);
            connection.filter(|_| is_admitted).cloned()
        };
        if let Some(connection) = self.connector.with(admitted) {
            return Ok(connection);
        }
        (self.connector).with(|state, now| state.detector.handle_blocked_call(now, timer));
        self.connector.wake_task.notify_one();
        loop {
            // Made before the checks, so that it hears of any change after them.
            let woken = self.connector.wake_calls.notified();
            if let Some(connection) = self.connector.with(admitted) {
                return Ok(connection);
            }
            let _ = timeout(self.time_left(timer)?, woken).await;
        }
    }

    /// Resolves once a call that has been sent is to wait no longer.
    async fn expiry(&self, timer: &CallTimer) -> Error {
        loop {
            match self.time_left(timer) {
                Ok(left) => sleep(left).await,
                // The master may yet carry it out.
                Err(Error::MasterUnreachable { .. }) if timer.kind != CallKind::Urgent => {
                    return self.connector.explain(Expiry::Unanswered);
                }
                Err(error) => return error,
            }
        }
    }

    pub(super) fn unreachable(&self) -> Error {
        self.connector.explain(Expiry::Disconnected)
    }

    fn time_left(&self, timer: &CallTimer) -> Result<Duration> {
        if self.task.is_finished() {
            return Err(Error::Closed);
        }
        let left = (self.connector).with(|state, now| state.detector.poll_wait(now, timer));
        left.map_err(|expiry| self.connector.explain(expiry))
    }
}

impl Drop for MasterClient {
    /// The connection sends its last releases as it goes, which it cannot once the task has ended.
    fn drop(&mut self) {
        self.connector.state.lock().connection = Err(String::new());
    }
}

impl Connector {
    /// Reads the clock under the lock, so that the detector's time never goes back.
    fn with<T>(&self, act: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        act(&mut state, self.started.elapsed())
    }

    async fn run(self: Arc<Self>, secret: Option<Secret>, caller: ClientInfo) {
        let (mut dials, mut serving) = (FuturesUnordered::new(), JoinSet::new());
        loop {
            let left = match self.with(|state, now| (state.detector.poll_action(now), now)) {
                (DetectorAction::Dial, _) => {
                    let connector = self.clone();
                    let on_frame = move |reply: Option<&Reply>| connector.handle_frame(reply);
                    dials.push(Connection::dial(
                        &self.address,
                        secret.as_ref(),
                        caller.clone(),
                        on_frame,
                    ));
                    continue;
                }
                (DetectorAction::Ping(ping), _) => {
                    if let Ok(connection) = &self.state.lock().connection {
                        connection.ping(ping);
                    }
                    continue;
                }
                (DetectorAction::Sleep(until), now) => until - now,
            };
            tokio::select! {
                biased;
                Some(_) = serving.join_next() => self.with(|state, now| {
                    state.detector.handle_close(now);
                    state.connection = Err("the connection was lost".into());
                }),
                Some(dialled) = dials.next() => {
                    match dialled {
                        Ok(_) if !self.with(|state, now| state.detector.needs_connection(now)) => {
                            self.with(|state, now| state.detector.handle_dial_failure(now, false));
                        }
                        Ok((connection, serve)) => {
                            (dials, serving) = (FuturesUnordered::new(), JoinSet::new());
                            self.with(|state, now| {
                                state.detector.handle_welcome(now, &connection.welcome);
                                state.connection = Ok(Arc::new(connection));
                            });
                            serving.spawn(serve);
                        }
                        Err(error) => self.with(|state, now| {
                            state.detector.handle_dial_failure(now, error.is_permanent());
                            if let Err(reason) = &mut state.connection {
                                *reason = error.to_string();
                            }
                        }),
                    }
                    self.wake_calls.notify_waiters();
                }
                () = self.wake_task.notified() => {}
                () = sleep(left) => {}
            }
        }
    }

    fn handle_frame(&self, reply: Option<&Reply>) {
        if self.with(|state, now| state.detector.handle_reply(now, reply)) {
            self.wake_calls.notify_waiters();
        }
    }

    fn explain(&self, expiry: Expiry) -> Error {
        let reason = match expiry {
            Expiry::Unanswered => {
                return Error::TimedOut {
                    after: self.timeout,
                };
            }
            Expiry::Silent => "it has stopped answering; it may be frozen or cut off".into(),
            Expiry::Rebuilding => "it is rebuilding its index".into(),
            Expiry::Disconnected => {
                let reason = self.state.lock().connection.as_ref().err().cloned();
                reason.unwrap_or_else(|| "the connection was lost".into())
            }
        };
        let address = self.address.to_string();
        Error::MasterUnreachable { address, reason }
    }
}
