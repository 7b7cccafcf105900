//! The task that keeps a donor joined to its master.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use store_protocol::{
    Call, ConnectionError, Extent, FromMaster, Heartbeat, Id, Join, Leave, Orders, Receiver, Reply,
    Sender, ToMaster, Welcome,
};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use transfer_engine::{Buffer, Engine, LinkToken};

use crate::ledger::{BadOrders, Ledger};

const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// How long a leaving donor waits for the master to let it go.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// The master's silence is counted in this many waits, so a pause of this process costs only one.
const SILENT_WAITS: u32 = 8;

const JOIN_CALL: u64 = 1;
const LEAVE_CALL: u64 = 2;

pub(crate) struct Service {
    engine: Engine,
    memory: Buffer,
    master: String,
    id: u64,
    started: Instant,
    ledger: Arc<Mutex<Ledger>>,
    standing: watch::Sender<Standing>,
}

/// Where a donor stands with the master, and why if it has not joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Trying(String),
    Refused(String),
    Joined,
}

struct Session {
    sender: Sender<ToMaster>,
    receiver: Receiver<FromMaster>,
    welcome: Welcome,
}

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
enum Breach {
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(transparent)]
    Orders(#[from] BadOrders),
    #[error("cannot fence a writer: {0}")]
    Fence(#[from] transfer_engine::Error),
    #[error("the master has gone silent")]
    Silence,
}

impl Service {
    pub(crate) fn new(
        engine: Engine,
        memory: Buffer,
        master: &str,
        standing: watch::Sender<Standing>,
    ) -> Self {
        Self {
            engine,
            memory,
            master: master.into(),
            id: RandomState::new().hash_one(std::process::id()),
            started: Instant::now(),
            ledger: Arc::default(),
            standing,
        }
    }

    pub(crate) fn ledger(&self) -> Arc<Mutex<Ledger>> {
        self.ledger.clone()
    }

    pub(crate) async fn run(self, stopped: oneshot::Receiver<()>) {
        let mut session = None;
        tokio::select! {
            _ = stopped => {}
            () = self.stay_joined(&mut session) => {}
        }
        self.withdraw(session).await;
    }

    async fn stay_joined(&self, session: &mut Option<Session>) {
        loop {
            let Err(breach) = self.serve(session).await;
            *session = None;
            let standing = match &breach {
                Breach::Connection(error) if error.is_permanent() => Standing::Refused,
                _ => Standing::Trying,
            };
            let before = self.standing.send_replace(standing(breach.to_string()));
            if before == Standing::Joined {
                let master = &self.master;
                tracing::warn!(master, %breach, "lost the master; will join again");
            }
            sleep(REDIAL_PAUSE).await;
        }
    }

    async fn serve(&self, session: &mut Option<Session>) -> Result<Infallible, Breach> {
        let (sender, receiver, welcome) = store_protocol::dial(&self.master).await?;
        sender.send(&ToMaster::new(JOIN_CALL, Call::Join(self.offer())))?;
        let session = session.insert(Session {
            sender,
            receiver,
            welcome,
        });
        let mut next_heartbeat = Instant::now();
        loop {
            // The master's own heartbeats bring this loop round often enough.
            if next_heartbeat <= Instant::now() {
                next_heartbeat = Instant::now() + welcome.heartbeat_interval();
                session.sender.send(&self.heartbeat())?;
            }
            match session.next().await? {
                Some(Reply::Orders(orders)) => self.obey(session, orders).await?,
                Some(Reply::Joined(_)) => {
                    tracing::info!(master = self.master, bytes = self.memory.len(), "joined");
                    self.standing.send_replace(Standing::Joined);
                }
                Some(Reply::Refusal(refusal)) => Err(ConnectionError::Refused(refusal))?,
                _ => {}
            }
        }
    }

    fn heartbeat(&self) -> ToMaster {
        let engine = &self.engine;
        let heartbeat = Heartbeat::new(
            engine.incarnation().into(),
            engine.name(),
            engine.queue_pairs(),
        );
        ToMaster::one_way(Call::Heartbeat(heartbeat))
    }

    fn offer(&self) -> Join {
        let offer = Join {
            donor: self.id,
            address: self.engine.address().to_string(),
            incarnation: self.engine.incarnation().into(),
            memory: Extent {
                addr: self.memory.addr(),
                len: self.memory.len() as u64,
            },
            name: self.engine.name().into(),
            ..Join::default()
        };
        self.ledger.lock().join(self.started.elapsed(), offer)
    }

    async fn obey(&self, session: &Session, orders: Orders) -> Result<(), Breach> {
        let guard = Duration::from_micros(session.welcome.guard_micros);
        let duties = self
            .ledger
            .lock()
            .obey(self.started.elapsed(), guard, orders)?;
        if let Some(floor) = duties.fence_below {
            self.engine.fence_below(link_token(floor)).await?;
        }
        for token in duties.fences {
            self.engine.fence(link_token(token)).await?;
        }
        Ok(session
            .sender
            .send(&ToMaster::one_way(Call::Ack(duties.ack)))?)
    }

    /// Gives the memory back. The engine may map something else at the same addresses later, so
    /// first every writer that knows them is fenced, and every reader's guard runs out.
    async fn withdraw(self, session: Option<Session>) {
        let floor = match session {
            Some(session) => timeout(LEAVE_TIMEOUT, session.leave()).await.ok().flatten(),
            None => None,
        };
        let (seen_epoch, guarded_for) = {
            let ledger = self.ledger.lock();
            (
                ledger.seen_epoch(),
                ledger.guarded_for(self.started.elapsed()),
            )
        };
        // With no word from the master, any token of its epoch may be in use here.
        let whole_epoch = Id {
            epoch: seen_epoch,
            serial: u64::MAX,
        };
        let fenced = match floor.or((seen_epoch > 0).then_some(whole_epoch)) {
            Some(floor) => self.engine.fence_below(link_token(floor)).await,
            None => Ok(()),
        };
        let unregistered = self
            .engine
            .unregister(&[self.memory.region().clone()])
            .await;
        if let Err(error) = fenced.and(unregistered) {
            tracing::warn!(%error, "cannot withdraw the lent memory from the engine");
        }

        // `Donor::shutdown` returns here; only the addresses stay taken.
        drop(self.standing);
        sleep(guarded_for).await;
    }
}

impl Session {
    async fn next(&mut self) -> Result<Option<Reply>, Breach> {
        let wait = Duration::from_micros(self.welcome.silence_micros) / SILENT_WAITS;
        for _ in 0..SILENT_WAITS {
            if let Ok(message) = timeout(wait, self.receiver.next()).await {
                return Ok(message?.reply);
            }
        }
        Err(Breach::Silence)
    }

    /// Returns a token above all that may write here, if the master answers.
    async fn leave(mut self) -> Option<Id> {
        let leave = ToMaster::new(LEAVE_CALL, Call::Leave(Leave::default()));
        self.sender.send(&leave).ok()?;
        loop {
            if let Some(Reply::Left(left)) = self.next().await.ok()? {
                return Some(left.fence_below);
            }
        }
    }
}

fn link_token(Id { epoch, serial }: Id) -> LinkToken {
    LinkToken { epoch, serial }
}
