//! The task that keeps a donor joined to its master.

mod switch;
mod withdrawal;

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_protocol::{
    Call, Caller, Commit, ConnectionError, Extent, Fetched, FromMaster, Heartbeat, Id, Join, Leave,
    Left, Orders, Receiver, Reply, Sender, ToMaster, Welcome, WithdrawDisk, micros,
};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use transfer_engine::metadata::{self, MasterAddress};
use transfer_engine::{Buffer, Engine, FileRange, LinkToken};

use crate::backing;
use crate::departure::{Departure, FAILOVER_TIME, Notice};
use crate::disk::Disk;
use crate::fetcher::Fetcher;
use crate::ledger::{BadOrders, Ledger, Legacy};
use crate::succession::Pause;
use crate::syncs::Syncs;

pub(crate) const REDIAL_PAUSE: Duration = Duration::from_millis(50);

/// How long past its deadline a leaving donor waits for the master to let it go.
const LEAVE_GRACE: Duration = Duration::from_secs(2);

/// The master's silence is counted in this many waits, so a pause of this process costs only one.
const SILENT_WAITS: u32 = 8;

/// A master's silence below this says more about the machines' load than about the master.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(1);

/// The orders that arrive together wait for a slow disk for at most this share of a guard, so that
/// the master still hears from the donor in time to grant guards.
const DISK_PATIENCE_SHARE: u32 = 8;

const JOIN_CALL: u64 = 1;
const LEAVE_CALL: u64 = 2;
const WITHDRAW_CALL: u64 = 3;

pub(crate) struct Service {
    engine: Engine,
    name: String,
    fetcher: Fetcher,
    /// Where the memory lies, if in a file.
    pub(crate) file: Option<FileRange>,
    disk: Option<Disk>,
    pub(crate) disk_use: watch::Sender<DiskUse>,
    syncs: Syncs,
    master: MasterAddress,
    id: u64,
    former_id: u64,
    /// The engine's earlier donors have shut out the writers of every epoch below this.
    least_epoch: u64,
    started: Instant,
    ledger: Arc<Mutex<Ledger>>,
    standing: watch::Sender<Standing>,
    notice: Notice,
    pub(crate) outage_timeout: Option<Duration>,
    pauses: mpsc::Receiver<Pause>,
}

/// Where a donor stands with the master, and why if it has not joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Trying(String),
    Refused(String),
    /// A master has taken its offer, and has yet to accept its copies.
    Joining,
    Joined,
    Gone(Departure),
}

/// How far the withdrawal of a donor's disk has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DiskUse {
    Lent,
    Withdrawing,
    Withdrawn,
}

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Breach {
    #[error(transparent)]
    Election(#[from] metadata::Error),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(transparent)]
    Orders(#[from] BadOrders),
    #[error("cannot fence a writer: {0}")]
    Fence(#[from] transfer_engine::Error),
    #[error("cannot sync the disk: {0}")]
    Disk(std::io::Error),
    #[error("the master has gone silent")]
    Silence,
    #[error("another donor of this engine has fenced the master's writers")]
    Fenced,
    #[error("another master leads now")]
    Superseded,
    #[error("a take-over failed at its last step: {0}")]
    Successor(std::io::Error),
}

impl Breach {
    /// Whether another attempt would end the same way.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Connection(error) => error.is_permanent(),
            Self::Election(error) => error.is_permanent(),
            _ => false,
        }
    }
}

impl Service {
    pub(crate) fn new(
        engine: Engine,
        name: String,
        memory: Buffer,
        disk: Option<(Disk, Legacy)>,
        master: MasterAddress,
        standing: watch::Sender<Standing>,
        notice: Notice,
    ) -> Self {
        let (disk, legacy) = disk.unzip();
        Self {
            file: None,
            disk,
            disk_use: watch::Sender::new(DiskUse::Lent),
            syncs: Syncs::default(),
            former_id: 0,
            fetcher: Fetcher::new(engine.clone(), memory),
            least_epoch: engine.fenced_below().map_or(0, |floor| floor.epoch),
            engine,
            name,
            master,
            id: legacy.as_ref().map_or_else(crate::random_id, |it| it.donor),
            started: Instant::now(),
            ledger: Arc::new(Ledger::inheriting(legacy.unwrap_or_default()).into()),
            standing,
            notice,
            outage_timeout: None,
            pauses: mpsc::channel(1).1,
        }
    }

    pub(crate) fn ledger(&self) -> Arc<Mutex<Ledger>> {
        self.ledger.clone()
    }

    pub(crate) async fn run(mut self) {
        let notice = self.notice.clone();
        // With a disk it can do without a master.
        let own = self.disk.as_ref().map(|_| FAILOVER_TIME);
        let patience = self.outage_timeout.into_iter().chain(own).min();
        let forsaken = notice.forsaken(self.standing.subscribe(), patience);
        let file = self.file.take();
        let left = tokio::select! {
            never = backing::watch(file.as_ref(), &notice) => match never {},
            left = self.stay_joined() => left,
            () = forsaken => None,
            () = notice.overdue_by(LEAVE_GRACE) => None,
        };
        self.withdraw(left, file).await;
    }

    /// Goes on until a master has let the donor go, or it is time to leave and none is there.
    async fn stay_joined(&mut self) -> Option<Left> {
        loop {
            let breach = match self.attempt().await {
                Ok(left) => return left,
                Err(breach) => breach,
            };
            let standing = match breach.is_permanent() {
                true => Standing::Refused,
                false => Standing::Trying,
            };
            let before = self.standing.send_replace(standing(breach.to_string()));
            if before == Standing::Joined {
                tracing::warn!(master = %self.master, %breach, "lost the master; will join again");
            }
            self.fetcher.end_all().await;
            self.syncs.reset();
            if let Breach::Disk(error) = breach {
                tracing::error!(%error, "the disk has failed; going on with empty memory and no disk");
                self.abandon_disk();
            }
            sleep(REDIAL_PAUSE).await;
        }
    }

    /// The disk will miss what is removed from now on, so no master may take it for this donor's.
    fn abandon_disk(&mut self) {
        self.disk.take().into_iter().for_each(Disk::abandon);
        self.former_id = std::mem::replace(&mut self.id, crate::random_id());
        self.ledger.lock().disown_copies();
    }

    /// Dials the master, and serves it until one of the two ends that.
    async fn attempt(&mut self) -> Result<Option<Left>, Breach> {
        let master = self.master.clone();
        let leader = tokio::select! {
            biased;
            () = self.time_to_go() => return Ok(None),
            leader = master.resolve() => leader?,
        };
        let mut superseded = pin!(master.superseded(&leader));
        let (sender, receiver, welcome) = tokio::select! {
            () = self.time_to_go() => return Ok(None),
            () = &mut superseded => return Err(Breach::Superseded),
            connection = store_protocol::dial(&leader, self.engine.secret(), Caller::default()) => connection?,
        };
        let left = self.serve(sender, receiver, welcome, superseded).await?;
        Ok(Some(left))
    }

    /// Resolves once a donor that is to leave has no reason to wait for a master.
    async fn time_to_go(&self) {
        self.notice.changed_from(None).await;
        if self.ledger.lock().usage().copies > 0 {
            self.notice.overdue_by(Duration::ZERO).await;
        }
    }

    async fn serve(
        &mut self,
        sender: Sender<ToMaster>,
        mut receiver: Receiver<FromMaster>,
        welcome: Welcome,
        mut superseded: impl Future<Output = ()> + Unpin,
    ) -> Result<Left, Breach> {
        sender.send(&ToMaster::new(JOIN_CALL, Call::Join(self.offer())))?;
        let guard = Duration::from_micros(welcome.guard_micros);
        let wait = guard.max(SHORTEST_PATIENCE) / SILENT_WAITS;
        let (mut silent_waits, mut waiting_since) = (0, Instant::now());
        let (mut next_heartbeat, mut told_deadline) = (Instant::now(), None);
        let mut backlog_since = None;
        let (mut disk_use, mut has_told_of_disk) = (self.disk_use.subscribe(), false);
        loop {
            // The master's own heartbeats bring this loop round often enough.
            if next_heartbeat <= Instant::now() {
                next_heartbeat = Instant::now() + welcome.heartbeat_interval();
                sender.send(&self.heartbeat())?;
                self.check_fence()?;
            }
            self.syncs.start(self.disk.as_ref());
            // A master can hand over only what it has learnt of.
            let is_joined = *self.standing.borrow() == Standing::Joined;
            let notice = async {
                if !is_joined {
                    self.notice.overdue_by(Duration::ZERO).await;
                }
                self.notice.changed_from(told_deadline).await
            };
            let FromMaster { reply, .. } = tokio::select! {
                biased;
                () = &mut superseded => return Err(Breach::Superseded),
                deadline = notice => {
                    told_deadline = Some(deadline);
                    self.ledger.lock().resign();
                    let hand_over_micros = micros(deadline.duration_since(Instant::now()));
                    let leave = Leave { hand_over_micros, lingers: self.notice.lingers() };
                    sender.send(&ToMaster::new(LEAVE_CALL, Call::Leave(leave)))?;
                    continue;
                }
                true = async { disk_use.wait_for(|it| *it != DiskUse::Lent).await.is_ok() }, if !has_told_of_disk => {
                    has_told_of_disk = true;
                    sender.send(&ToMaster::new(WITHDRAW_CALL, Call::WithdrawDisk(WithdrawDisk {})))?;
                    continue;
                }
                Some(pause) = self.pauses.recv(), if is_joined && told_deadline.is_none() => {
                    match self.switch(pause, guard).await? {
                        true => return Ok(Left::default()),
                        false => continue,
                    }
                }
                Some(unwritten) = async { self.disk.as_mut()?.next_unwritten().await } => {
                    report(&sender, Vec::new(), unwritten)?;
                    continue;
                }
                Some(fetched) = self.fetcher.next() => {
                    sender.send(&ToMaster::one_way(Call::Fetched(fetched)))?;
                    continue;
                }
                Some(synced) = self.syncs.next() => {
                    sender.send(&ToMaster::one_way(Call::Synced(synced.map_err(Breach::Disk)?)))?;
                    continue;
                }
                message = receiver.next() => message?,
                () = sleep_until(waiting_since + wait) => {
                    (silent_waits, waiting_since) = (silent_waits + 1, Instant::now());
                    if silent_waits == SILENT_WAITS {
                        return Err(Breach::Silence);
                    }
                    continue;
                }
            };
            match reply {
                Some(Reply::Orders(orders)) => {
                    if !is_joined {
                        self.standing.send_replace(Standing::Joining);
                    }
                    let arrived_at = backlog_since.unwrap_or_else(Instant::now);
                    backlog_since = receiver.has_backlog().then_some(arrived_at);
                    self.obey(&sender, guard, arrived_at, orders).await?;
                }
                Some(Reply::Joined(joined)) => {
                    self.ledger.lock().joined(joined);
                    self.disk.iter().for_each(Disk::mark_joined);
                    let bytes = self.fetcher.region().len();
                    tracing::info!(master = %self.master, bytes, "joined");
                    self.standing.send_replace(Standing::Joined);
                }
                Some(Reply::Left(left)) if told_deadline.is_some() => return Ok(left),
                Some(Reply::Statuses(_)) => _ = self.disk_use.send_replace(DiskUse::Withdrawn),
                Some(Reply::Refusal(refusal)) => Err(ConnectionError::Refused(refusal))?,
                _ => {}
            }
            (silent_waits, waiting_since) = (0, Instant::now());
        }
    }

    /// A ward that leaves with no word from the master fences a whole epoch, for the engine that it
    /// shares with this donor. Joining again moves the master's epoch, which interrupts every donor,
    /// so one that is leaving, as a ward is after a take-over, does without writers.
    fn check_fence(&mut self) -> Result<(), Breach> {
        let floor = self.engine.fenced_below().map_or(0, |floor| floor.epoch);
        let is_staying = *self.standing.borrow() == Standing::Joined && !self.notice.is_given();
        // No master can move past the last epoch.
        if is_staying && floor > self.ledger.lock().seen_epoch() && floor < u64::MAX {
            self.least_epoch = floor;
            return Err(Breach::Fenced);
        }
        Ok(())
    }

    fn heartbeat(&self) -> ToMaster {
        let engine = &self.engine;
        let heartbeat = Heartbeat::new(
            engine.incarnation().into(),
            engine.name(),
            engine.queue_pairs(),
        )
        .with_metrics_at(te_metrics::scrape_address(engine.address().host()));
        ToMaster::one_way(Call::Heartbeat(heartbeat))
    }

    fn offer(&self) -> Join {
        let offer = Join {
            donor: self.id,
            former_donor: self.former_id,
            address: self.engine.address().to_string(),
            incarnation: self.engine.incarnation().into(),
            memory: Extent {
                addr: self.fetcher.region().addr(),
                len: self.fetcher.region().len() as u64,
            },
            name: self.name.clone(),
            disk_bytes: self.disk.as_ref().map_or(0, Disk::reserved_bytes),
            ..Join::default()
        };
        let mut join = self.ledger.lock().join(self.started.elapsed(), offer);
        // A master whose tokens would all be turned away moves to a later epoch on hearing this.
        join.seen_epoch = join.seen_epoch.max(self.least_epoch);
        join
    }

    async fn obey(
        &mut self,
        sender: &Sender<ToMaster>,
        guard: Duration,
        arrived_at: Instant,
        orders: Orders,
    ) -> Result<(), Breach> {
        let mut duties = self
            .ledger
            .lock()
            .obey(self.started.elapsed(), guard, orders)?;
        let mut unwritten = duties.unwritten;
        if let Some(disk) = &self.disk {
            disk.keep_room_for(self.fetcher.region().len() as u64);
            duties.ack.disk = Some(disk.offer());
            if duties.wipes_disk {
                disk.wipe();
            }
            // Before the first wait, at which a leaving donor may drop this future. Its journal
            // would then list a forgotten copy beside the one that took its space.
            disk.forget(&duties.forgotten_on_disk);
            let forgotten: HashSet<_> = duties.forgotten_on_disk.into_iter().collect();
            duties
                .spills
                .retain(|it| !forgotten.contains(&it.copy.placement));
            let deadline = arrived_at + guard / DISK_PATIENCE_SHARE;
            unwritten.extend(
                disk.spill(duties.spills, self.fetcher.memory(), deadline)
                    .await,
            );
        }
        if let Some(floor) = duties.fence_below {
            self.engine.fence_below(link_token(floor)).await?;
        }
        for token in duties.fences {
            self.engine.fence(link_token(token)).await?;
        }
        if duties.syncs {
            self.syncs.request(duties.ack.sequence);
        }
        sender.send(&ToMaster::one_way(Call::Ack(duties.ack)))?;

        let mut failed = self.fetcher.start(duties.fetches);
        failed.extend(self.fetcher.start_loads(self.disk.as_ref(), duties.loads));
        if let Some(flush) = duties.flush {
            self.fetcher.start_flush(self.disk.as_ref(), flush);
        }
        report(sender, failed, unwritten)
    }
}

fn report(
    sender: &Sender<ToMaster>,
    failed: Vec<Id>,
    unwritten: Vec<Commit>,
) -> Result<(), Breach> {
    let fetched = Fetched {
        failed,
        unwritten,
        ..Fetched::default()
    };
    if fetched != Fetched::default() {
        sender.send(&ToMaster::one_way(Call::Fetched(fetched)))?;
    }
    Ok(())
}

fn link_token(Id { epoch, serial }: Id) -> LinkToken {
    LinkToken { epoch, serial }
}
