use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use transfer_engine::metadata::MasterAddress;
use transfer_engine::{Buffer, Engine};

use crate::adoption::Adopter;
use crate::backing::set_aside;
use crate::departure::{Departure, FAILOVER_TIME, Notice};
use crate::disk::Disk;
use crate::ledger::{Ledger, Legacy};
use crate::manifest::DonorUsage;
use crate::service::{DiskUse, Service, Standing};
use crate::succession::{Inheritance, Offering};
use crate::{Backing, Config, Error, SuccessorListener};

const LONGEST_HAND_OVER: Duration = Duration::from_secs(24 * 60 * 60);

/// Memory on loan to a store.
///
/// When it loses the master it keeps its objects, and keeps trying to join again. Dropping it does
/// what [`shutdown`](Self::shutdown) does, in the background.
#[derive(Debug)]
pub struct Donor {
    ledger: Arc<Mutex<Ledger>>,
    standing: watch::Receiver<Standing>,
    notice: Notice,
    has_disk: bool,
    disk_use: watch::Sender<DiskUse>,
    offering: Option<Arc<Offering>>,
    /// Cancelled once the donors of the subfolders that it adopted have left.
    wards_gone: CancellationToken,
}

impl Donor {
    /// Allocates memory on `engine` and lends it to the master at `master`, which is `host:port` or
    /// names an election whose leader is then followed (see [`MasterAddress`]). Returns
    /// once the master can place objects there, or at the [`join_timeout`](Config::join_timeout) if
    /// the master is still examining it. The memory is a segment with [a name](Config::name).
    /// If it fails to join, the memory is withdrawn before it returns.
    ///
    /// The engine may serve a client too, but can lend to only one store, whose master then decides
    /// which link tokens it accepts. Shut the donor down before its engine.
    pub async fn start(engine: Engine, master: &str, mut config: Config) -> Result<Self, Error> {
        let master: MasterAddress = master.parse().map_err(Error::Address)?;
        let address = master.to_string();
        config.take_granted_disk(&master, engine.secret()).await?;
        let disk = match &config.disk {
            Some(disk) => Some(
                Disk::open(disk, &address)
                    .await
                    .map_err(|cause| Error::Disk {
                        folder: disk.folder.clone(),
                        cause,
                    })?,
            ),
            None => None,
        };
        let join_timeout = config.join_timeout;
        let mut donor = Self::launch(engine, master, config, disk).await?;

        let mut has_met_master = false;
        let is_decided = |standing: &Standing| {
            has_met_master |= *standing == Standing::Joining;
            !matches!(standing, Standing::Trying(_) | Standing::Joining)
        };
        // A donor that has joined has started, even if it loses the master the next moment.
        let decision = async { Some(donor.standing.wait_for(is_decided).await.ok()?.clone()) };
        let decision = tokio::time::timeout(join_timeout, decision).await;
        let standing = decision.ok().flatten();
        let standing = standing.unwrap_or_else(|| donor.standing.borrow().clone());
        let has_failed = !has_met_master || matches!(standing, Standing::Refused(_));
        match standing {
            Standing::Joined | Standing::Gone(_) => Ok(donor),
            Standing::Trying(reason) | Standing::Refused(reason) if has_failed => {
                donor.shutdown().await;
                Err(Error::Join { address, reason })
            }
            // The master may be waiting for another donor's word on this one's disk, or have ended.
            _ => {
                tracing::warn!(master = address, "the master has yet to admit this donor");
                Ok(donor)
            }
        }
    }

    /// Starts a donor, which joins in the background.
    pub(crate) async fn launch(
        engine: Engine,
        master: MasterAddress,
        config: Config,
        disk: Option<(Disk, Legacy)>,
    ) -> Result<Self, Error> {
        let (memory, file) = match set_aside(&engine, &config).await {
            Ok(memory) => memory,
            Err(error) => {
                if let Some((disk, _)) = disk {
                    disk.close().await;
                }
                return Err(Error::Memory(error));
            }
        };
        let name = config.name.unwrap_or_else(|| engine.name().to_owned());
        let folder = config.disk.map(|it| it.folder);
        let (mut donor, mut service) = Self::new(engine, name, memory, disk, master, folder);
        service.outage_timeout = config.outage_timeout;
        service.file = file;
        let is_replaceable = config.is_replaceable && config.backing == Backing::Anonymous;
        donor.offering = is_replaceable.then(|| service.offering());
        tokio::spawn(service.run());
        Ok(donor)
    }

    pub(crate) fn inherit(
        engine: Engine,
        name: String,
        memory: Buffer,
        master: MasterAddress,
        inheritance: Inheritance,
    ) -> Self {
        let subfolder = inheritance.disk.as_ref().map(Disk::subfolder);
        let folder = subfolder.and_then(Path::parent).map(Path::to_owned);
        let (mut donor, mut service) = Self::new(engine, name, memory, None, master, folder);
        service.inherit(inheritance);
        donor.offering = Some(service.offering());
        tokio::spawn(service.run());
        donor
    }

    /// A donor that adopts the orphans in `folder`, and its service, which is yet to be run.
    fn new(
        engine: Engine,
        name: String,
        memory: Buffer,
        disk: Option<(Disk, Legacy)>,
        master: MasterAddress,
        folder: Option<PathBuf>,
    ) -> (Self, Service) {
        let (report, standing) = watch::channel(Standing::Trying("it did not answer".into()));
        let notice = Notice::default();
        let adopter = Adopter {
            engine: engine.clone(),
            master: master.clone(),
            name: name.clone(),
            lent_bytes: memory.len(),
            standing: standing.clone(),
            notice: notice.clone(),
        };
        let service = Service::new(engine, name, memory, disk, master, report, notice.clone());
        let donor = Self {
            ledger: service.ledger(),
            has_disk: folder.is_some(),
            disk_use: service.disk_use.clone(),
            standing,
            notice,
            offering: None,
            wards_gone: adopter.start(folder),
        };
        (donor, service)
    }

    /// Resolves once a master has taken its offer.
    pub(crate) async fn heard(&self) {
        let mut standing = self.standing.clone();
        let _ = standing
            .wait_for(|it| matches!(it, Standing::Joining | Standing::Joined))
            .await;
    }

    /// Lets a process of the same user on this host take a [replaceable](Config::is_replaceable)
    /// donor over. It gets the engine's address and name too, and up to four of the program's `sockets`.
    pub fn listen_for_successor(&self, sockets: Vec<OwnedFd>) -> io::Result<SuccessorListener> {
        let offering = self.offering.clone();
        let offering = offering.ok_or_else(|| io::Error::other("the donor is not replaceable"))?;
        SuccessorListener::bind(offering, sockets)
    }

    /// Whether its memory is part of a store at the moment.
    pub fn is_joined(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Joined)
    }

    /// Whether it was started with a disk.
    pub fn has_disk(&self) -> bool {
        self.has_disk
    }

    /// [`is_joined`](Self::is_joined), for a task that cannot borrow the donor.
    pub fn joined_probe(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let standing = self.standing.clone();
        move || matches!(*standing.borrow(), Standing::Joined)
    }

    /// What the master has committed here.
    pub fn usage(&self) -> DonorUsage {
        self.ledger.lock().usage()
    }

    /// Has the master hide the objects on its disk and write no more there, while its memory stays
    /// in the store. The disk keeps them for its next donor. Says whether a master has agreed
    /// within [`FAILOVER_TIME`]; if not, the next one is told.
    pub async fn withdraw_disk(&self) -> bool {
        self.disk_use
            .send_modify(|it| *it = DiskUse::Withdrawing.max(*it));
        let mut answers = self.disk_use.subscribe();
        let answer = answers.wait_for(|it| *it == DiskUse::Withdrawn);
        tokio::time::timeout(FAILOVER_TIME, answer).await.is_ok()
    }

    /// Takes no more puts, hands its objects over, and leaves at the end of `grace` (at most a day).
    /// Those that no other donor takes stay readable until then.
    pub fn leave_after(&self, grace: Duration) {
        self.notice.linger(grace.min(LONGEST_HAND_OVER));
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.notice.is_given()
    }

    pub(crate) fn has_left(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Gone(_))
    }

    /// Leaves the store and withdraws the memory. Objects with no other copy are lost, unless they
    /// are on its disk, where they await the next donor to use that.
    pub async fn shutdown(self) -> Departure {
        self.hand_over(Duration::ZERO).await
    }

    /// Like [`shutdown`](Self::shutdown), but first has the objects with no other copy saved on
    /// other donors or on its own disk, the most valuable first, for at most `within` (and at most a
    /// day). They stay readable meanwhile. With no master, it saves them to its disk by itself.
    ///
    /// Dropping this future changes nothing. To cut the handing over short, call `shutdown`.
    pub async fn hand_over(&self, within: Duration) -> Departure {
        self.notice.give(within.min(LONGEST_HAND_OVER));
        self.wards_gone.cancelled().await;
        let mut standing = self.standing.clone();
        let gone = standing
            .wait_for(|it| matches!(it, Standing::Gone(_)))
            .await;
        match gone.as_deref() {
            Ok(&Standing::Gone(departure)) => departure,
            _ => Departure::default(),
        }
    }
}

impl Drop for Donor {
    fn drop(&mut self) {
        self.notice.give(Duration::ZERO);
    }
}
