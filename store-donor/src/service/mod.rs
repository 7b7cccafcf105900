//! The task that keeps a donor joined to its master.

mod fetcher;
mod handle;
mod offline_spill;
mod seals;
mod switch;
mod syncs;
mod withdrawal;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_protocol::{
    Call, ClientInfo, Commit, ConnectionError, Extent, Fetched, FromMaster, Heartbeat, Id, Join,
    Leave, Left, Orders, Receiver, Reply, Sender, Superseded, ToMaster, Welcome, WithdrawDisk,
    dial_leader, micros,
};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use transfer_engine::metadata::MasterAddress;
use transfer_engine::{Buffer, Engine, FileRange, LinkToken};

use self::fetcher::Fetcher;
pub(crate) use self::handle::{DiskUse, ServiceHandle};
use self::seals::Seals;
use self::syncs::Syncs;
use crate::core::{BadOrders, Core, DiskContents};
use crate::disk::Disk;
use crate::leaving::{JoinState, LeaveDeadline};
use crate::succession::Pause;
use crate::{Config, Error, FAILOVER_TIME, backing};

pub(crate) const REDIAL_PAUSE: Duration = Duration::from_millis(50);

/// How long past its deadline a leaving donor waits for the master to let it go.
const LEAVE_GRACE: Duration = Duration::from_secs(2);

/// The master's silence is counted in this many waits, so a pause of this process costs only one.
const SILENT_WAITS: u32 = 8;

/// A master's silence below this says more about the machines' load than about the master.
const SHORTEST_SILENCE: Duration = Duration::from_secs(1);

/// The orders that arrive together wait for a slow disk for at most this share of a guard, so that
/// the master still hears from the donor in time to grant guards.
const DISK_WAIT_SHARE: u32 = 8;

const JOIN_CALL: u64 = 1;
const LEAVE_CALL: u64 = 2;
const WITHDRAW_CALL: u64 = 3;

pub(crate) struct Service {
    pub(crate) engine: Engine,
    pub(crate) name: String,
    fetcher: Fetcher,
    seals: Seals,
    /// Where the memory lies, if in a file.
    file: Option<FileRange>,
    disk: Option<Disk>,
    /// As its latest master has said. Until one has, nothing is dropped.
    evicts_from_disk: bool,
    disk_use: watch::Sender<DiskUse>,
    syncs: Syncs,
    pub(crate) master: MasterAddress,
    id: u64,
    former_id: u64,
    /// The engine's earlier donors have shut out the writers of every epoch below this.
    least_epoch: u64,
    started: Instant,
    core: Arc<Mutex<Core>>,
    state: watch::Sender<JoinState>,
    deadline: LeaveDeadline,
    outage_timeout: Option<Duration>,
    pauses: mpsc::Receiver<Pause>,
}

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
enum SessionError {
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
    #[error("a take-over failed at its last step: {0}")]
    Successor(std::io::Error),
}

impl Service {
    /// A donor with no disk, under a new id.
    pub(crate) fn new(engine: Engine, name: String, memory: Buffer, master: MasterAddress) -> Self {
        Self {
            file: None,
            disk: None,
            evicts_from_disk: false,
            disk_use: watch::Sender::new(DiskUse::Lent),
            seals: Seals::default(),
            syncs: Syncs::default(),
            former_id: 0,
            fetcher: Fetcher::new(engine.clone(), memory),
            least_epoch: fenced_epoch(&engine),
            engine,
            name,
            master,
            id: crate::random_id(),
            started: Instant::now(),
            core: Arc::default(),
            state: watch::Sender::new(JoinState::Trying("it did not answer".into())),
            deadline: LeaveDeadline::default(),
            outage_timeout: None,
            pauses: mpsc::channel(1).1,
        }
    }

    /// Allocates the memory that `config` asks for. If that fails, it closes the disk.
    pub(crate) async fn allocate(
        engine: Engine,
        master: MasterAddress,
        config: &Config,
        disk: Option<(Disk, DiskContents)>,
    ) -> Result<Self, Error> {
        let (memory, file) = match backing::allocate(&engine, config).await {
            Ok(memory) => memory,
            Err(error) => {
                if let Some((disk, _)) = disk {
                    disk.close().await;
                }
                return Err(Error::Memory(error));
            }
        };
        let name = config.name.as_deref().unwrap_or(engine.name()).to_owned();
        let mut service = Self::new(engine, name, memory, master);
        (service.file, service.outage_timeout) = (file, config.outage_timeout);
        if let Some((disk, contents)) = disk {
            (service.id, service.disk) = (contents.donor, Some(disk));
            *service.core.lock() = Core::from_disk(contents);
        }
        Ok(service)
    }

    pub(crate) fn handle(&self) -> ServiceHandle {
        ServiceHandle {
            core: self.core.clone(),
            state: self.state.subscribe(),
            deadline: self.deadline.clone(),
            disk_use: self.disk_use.clone(),
        }
    }

    pub(crate) fn lent_bytes(&self) -> usize {
        self.fetcher.region().len()
    }

    /// The folder that its disk shares with other donors'.
    pub(crate) fn disk_folder(&self) -> Option<PathBuf> {
        Some(self.disk.as_ref()?.subfolder().parent()?.to_owned())
    }

    pub(crate) async fn run(mut self) {
        let deadline = self.deadline.clone();
        // With a disk it can do without a master.
        let own = self.disk.as_ref().map(|_| FAILOVER_TIME);
        let limit = self.outage_timeout.into_iter().chain(own).min();
        let outage = deadline.outage_exceeds(self.state.subscribe(), limit);
        let file = self.file.take();
        let left = tokio::select! {
            never = backing::watch(file.as_ref(), &deadline) => match never {},
            left = self.stay_joined() => left,
            () = outage => None,
            () = deadline.overdue_by(LEAVE_GRACE) => None,
        };
        self.withdraw(left, file).await;
    }

    /// Goes on until a master has let the donor go, or it is time to leave and none is there.
    async fn stay_joined(&mut self) -> Option<Left> {
        self.seals = Seals::register(&self.engine).await;
        loop {
            let error = match self.attempt().await {
                Ok(left) => return left,
                Err(error) => error,
            };
            let state = match &error {
                SessionError::Connection(error) if error.is_permanent() => JoinState::Refused,
                _ => JoinState::Trying,
            };
            let before = self.state.send_replace(state(error.to_string()));
            if before == JoinState::Joined {
                tracing::warn!(master = %self.master, %error, "lost the master; will join again");
            }
            self.fetcher.end_all().await;
            self.syncs.reset();
            if let SessionError::Disk(error) = error {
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
        self.core.lock().disown_copies();
    }

    /// Dials the master, and serves it until one of the two ends that.
    async fn attempt(&mut self) -> Result<Option<Left>, SessionError> {
        let (sender, receiver, welcome, superseded) = tokio::select! {
            biased;
            () = self.time_to_go() => return Ok(None),
            dialled = dial_leader(&self.master, self.engine.secret(), ClientInfo::default()) => dialled?,
        };
        self.evicts_from_disk = welcome.evicts_from_disk;
        let left = self.serve(sender, receiver, welcome, superseded).await?;
        Ok(Some(left))
    }

    /// Resolves once a donor that is to leave has no reason to wait for a master.
    async fn time_to_go(&self) {
        self.deadline.changed_from(None).await;
        if self.core.lock().usage().copies > 0 {
            self.deadline.overdue_by(Duration::ZERO).await;
        }
    }

    async fn serve(
        &mut self,
        sender: Sender<ToMaster>,
        mut receiver: Receiver<FromMaster>,
        welcome: Welcome,
        mut superseded: Superseded,
    ) -> Result<Left, SessionError> {
        sender.send(&ToMaster::new(JOIN_CALL, Call::Join(self.offer())))?;
        let guard = Duration::from_micros(welcome.guard_micros);
        let wait = guard.max(SHORTEST_SILENCE) / SILENT_WAITS;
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
            let is_joined = *self.state.borrow() == JoinState::Joined;
            let new_deadline = async {
                if !is_joined {
                    self.deadline.overdue_by(Duration::ZERO).await;
                }
                self.deadline.changed_from(told_deadline).await
            };
            let FromMaster { reply, .. } = tokio::select! {
                biased;
                () = &mut superseded => return Err(ConnectionError::Superseded.into()),
                deadline = new_deadline => {
                    told_deadline = Some(deadline);
                    self.core.lock().resign();
                    let hand_over_micros = micros(deadline.duration_since(Instant::now()));
                    let leave = Leave { hand_over_micros, lingers: self.deadline.lingers() };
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
                    sender.send(&ToMaster::one_way(Call::Synced(synced.map_err(SessionError::Disk)?)))?;
                    continue;
                }
                message = receiver.next() => message?,
                () = sleep_until(waiting_since + wait) => {
                    (silent_waits, waiting_since) = (silent_waits + 1, Instant::now());
                    if silent_waits == SILENT_WAITS {
                        return Err(SessionError::Silence);
                    }
                    continue;
                }
            };
            match reply {
                Some(Reply::Orders(orders)) => {
                    if !is_joined {
                        self.state.send_replace(JoinState::Joining);
                    }
                    let arrived_at = backlog_since.unwrap_or_else(Instant::now);
                    backlog_since = receiver.has_backlog().then_some(arrived_at);
                    self.obey(&sender, guard, arrived_at, *orders).await?;
                }
                Some(Reply::Joined(joined)) => {
                    self.core.lock().joined(joined);
                    self.disk.iter().for_each(Disk::mark_joined);
                    tracing::info!(master = %self.master, bytes = self.lent_bytes(), "joined");
                    self.state.send_replace(JoinState::Joined);
                }
                Some(Reply::Left(left)) if told_deadline.is_some() => return Ok(left),
                Some(Reply::Statuses(_)) => _ = self.disk_use.send_replace(DiskUse::Withdrawn),
                Some(Reply::Refusal(refusal)) => Err(ConnectionError::Refused(refusal))?,
                _ => {}
            }
            (silent_waits, waiting_since) = (0, Instant::now());
        }
    }

    /// An adopted donor that leaves with no word from the master fences a whole epoch, for the engine
    /// that it shares with this one. Joining again moves the master's epoch, which interrupts every
    /// donor, so one that is leaving, as adopted ones are after a take-over, does without writers.
    fn check_fence(&mut self) -> Result<(), SessionError> {
        let floor = fenced_epoch(&self.engine);
        let is_staying = *self.state.borrow() == JoinState::Joined && !self.deadline.is_set();
        // No master can move past the last epoch.
        if is_staying && floor > self.core.lock().seen_epoch() && floor < u64::MAX {
            self.least_epoch = floor;
            return Err(SessionError::Fenced);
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
                len: self.lent_bytes() as u64,
            },
            seals: self.seals.extent(),
            name: self.name.clone(),
            disk_bytes: self.disk.as_ref().map_or(0, Disk::reserved_bytes),
            ..Join::default()
        };
        let mut join = self.core.lock().join(self.started.elapsed(), offer);
        // A master whose tokens would all be turned away moves to a later epoch on hearing this.
        join.seen_epoch = join.seen_epoch.max(self.least_epoch);
        join
    }

    /// Shuts out the writers below `floor`, and lists the puts that they have sealed.
    async fn fence_and_take_seals(&self, floor: Id) -> transfer_engine::Result<()> {
        self.engine.fence_below(link_token(floor)).await?;
        self.core.lock().take_seals(&self.seals.read());
        Ok(())
    }

    async fn obey(
        &mut self,
        sender: &Sender<ToMaster>,
        guard: Duration,
        arrived_at: Instant,
        orders: Orders,
    ) -> Result<(), SessionError> {
        if let Some(floor) = orders.fence_below {
            self.fence_and_take_seals(floor).await?;
        }
        let now = self.started.elapsed();
        let mut effects = self.core.lock().obey(now, guard, orders)?;
        let mut unwritten = effects.unwritten;
        if let Some(disk) = &self.disk {
            disk.keep_room_for(self.lent_bytes() as u64);
            effects.ack.disk = Some(disk.offer());
            if effects.wipes_disk {
                disk.wipe();
            }
            // Before the first wait, at which a leaving donor may drop this future. Its journal
            // would then list a forgotten copy beside the one that took its space.
            disk.forget(&effects.forgotten_on_disk);
            let forgotten: HashSet<_> = effects.forgotten_on_disk.into_iter().collect();
            let mut spills = effects.spills;
            spills.retain(|it| !forgotten.contains(&it.copy.placement));
            let deadline = arrived_at + guard / DISK_WAIT_SHARE;
            unwritten.extend(disk.spill(spills, self.fetcher.memory(), deadline).await);
        }
        for token in effects.fences {
            self.engine.fence(link_token(token)).await?;
        }
        if effects.clears_all_seals {
            self.seals.clear_all();
        }
        for seal in effects.cleared_seals {
            self.seals.clear(seal);
        }
        if effects.syncs {
            self.syncs.request(effects.ack.sequence);
        }
        sender.send(&ToMaster::one_way(Call::Ack(effects.ack)))?;

        let mut failed = self.fetcher.start(effects.fetches);
        failed.extend(self.fetcher.start_loads(self.disk.as_ref(), effects.loads));
        if let Some(flush) = effects.flush {
            self.fetcher.start_flush(self.disk.as_ref(), flush);
        }
        report(sender, failed, unwritten)
    }
}

fn report(
    sender: &Sender<ToMaster>,
    failed: Vec<Id>,
    unwritten: Vec<Commit>,
) -> Result<(), SessionError> {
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

fn fenced_epoch(engine: &Engine) -> u64 {
    engine.fenced_below().map_or(0, |floor| floor.epoch)
}

fn link_token(Id { epoch, serial }: Id) -> LinkToken {
    LinkToken { epoch, serial }
}
