use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use transfer_engine::Engine;
use transfer_engine::metadata::MasterAddress;

use crate::disk::Disk;
use crate::leaving::{Departure, JoinState};
use crate::service::{DiskUse, Service, ServiceHandle};
use crate::succession::Predecessor;
use crate::{Backing, Config, DonorUsage, Error, FAILOVER_TIME, SuccessorListener, adoption};

const LONGEST_HAND_OVER: Duration = Duration::from_secs(24 * 60 * 60);

/// Memory on loan to a store.
///
/// When it loses the master it keeps its objects, and keeps trying to join again. Dropping it does
/// what [`shutdown`](Self::shutdown) does, in the background.
#[derive(Debug)]
pub struct Donor {
    pub(crate) service: ServiceHandle,
    has_disk: bool,
    predecessor: Option<Arc<Predecessor>>,
    /// Cancelled once the donors of the subfolders that it adopted have left.
    adopted_gone: CancellationToken,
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
            Some(disk) => {
                let opened = Disk::open(disk, &address).await;
                Some(opened.map_err(Error::disk(&disk.folder))?)
            }
            None => None,
        };
        let service = Service::allocate(engine, master, &config, disk).await?;
        let is_replaceable = config.is_replaceable && config.backing == Backing::Anonymous;
        let donor = Self::spawn(service, is_replaceable);

        let mut has_met_master = false;
        let is_decided = |state: &JoinState| {
            has_met_master |= *state == JoinState::Joining;
            !matches!(state, JoinState::Trying(_) | JoinState::Joining)
        };
        // A donor that has joined has started, even if it loses the master the next moment.
        let decision = timeout(config.join_timeout, donor.service.wait_for(is_decided)).await;
        let latest = || donor.service.state.borrow().clone();
        let state = decision.ok().flatten().unwrap_or_else(latest);
        let has_failed = !has_met_master || matches!(state, JoinState::Refused(_));
        match state {
            JoinState::Joined | JoinState::Gone(_) => Ok(donor),
            JoinState::Trying(reason) | JoinState::Refused(reason) if has_failed => {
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

    /// Runs `service`, which joins in the background.
    pub(crate) fn spawn(mut service: Service, is_replaceable: bool) -> Self {
        let donor = Self {
            service: service.handle(),
            has_disk: service.disk_folder().is_some(),
            predecessor: is_replaceable.then(|| service.predecessor()),
            adopted_gone: adoption::start(&service),
        };
        tokio::spawn(service.run());
        donor
    }

    /// Lets a process of the same user on this host take a [replaceable](Config::is_replaceable)
    /// donor over. It gets the engine's address and name too, and up to four of the program's `sockets`.
    pub fn listen_for_successor(&self, sockets: Vec<OwnedFd>) -> io::Result<SuccessorListener> {
        let refusal = || io::Error::other("the donor is not replaceable");
        SuccessorListener::bind(self.predecessor.clone().ok_or_else(refusal)?, sockets)
    }

    /// Whether its memory is part of a store at the moment.
    pub fn is_joined(&self) -> bool {
        self.service.is_joined()
    }

    /// Whether it was started with a disk.
    pub fn has_disk(&self) -> bool {
        self.has_disk
    }

    /// [`is_joined`](Self::is_joined), for a task that cannot borrow the donor.
    pub fn joined_probe(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let state = self.service.state.clone();
        move || *state.borrow() == JoinState::Joined
    }

    /// What the master has placed here, with the puts that are being written.
    pub fn usage(&self) -> DonorUsage {
        self.service.core.lock().usage()
    }

    /// Has the master hide the objects on its disk and write no more there, while its memory stays
    /// in the store. The disk keeps them for its next donor. Says whether a master has agreed
    /// within [`FAILOVER_TIME`]; if not, the next one is told.
    pub async fn withdraw_disk(&self) -> bool {
        let disk_use = &self.service.disk_use;
        disk_use.send_modify(|it| *it = DiskUse::Withdrawing.max(*it));
        let mut answers = disk_use.subscribe();
        let answer = answers.wait_for(|it| *it == DiskUse::Withdrawn);
        timeout(FAILOVER_TIME, answer).await.is_ok()
    }

    /// Like [`hand_over`](Self::hand_over), but stays for the whole of `grace`, and does not wait.
    pub(crate) fn leave_after(&self, grace: Duration) {
        self.service.deadline.linger(grace.min(LONGEST_HAND_OVER));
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
        self.service.deadline.set(within.min(LONGEST_HAND_OVER));
        self.adopted_gone.cancelled().await;
        self.service.departure().await
    }
}

impl Drop for Donor {
    fn drop(&mut self) {
        self.service.deadline.set(Duration::ZERO);
    }
}
