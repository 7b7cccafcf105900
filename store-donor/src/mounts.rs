//! Lending further memory for a while: each mount is a donor of its own, on one engine.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use transfer_engine::Engine;

use crate::config::MAX_MOUNTS;
use crate::{Backing, Config, Donor, Error, random_id};

/// The memory that a process has mounted. Dropping it withdraws all of that, in the background.
pub struct Mounts {
    engine: Engine,
    master: String,
    config: Config,
    mounts: Mutex<Vec<Mount>>,
}

/// Names a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MountId(pub u64, pub u64);

struct Mount {
    /// `None` once it is unmounted, and its donor is leaving.
    id: Option<MountId>,
    donor: Arc<Donor>,
    range: Option<FileRangeId>,
}

/// A range of a file, by whatever path.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileRangeId {
    device: u64,
    inode: u64,
    offset: u64,
    len: usize,
}

impl Mounts {
    /// Mounts will join `master` with the name and the timeouts of `config`, and have no disk.
    pub fn new(engine: Engine, master: &str, config: &Config) -> Self {
        Self {
            engine,
            master: master.into(),
            config: Config {
                disk: None,
                takes_granted_disk: false,
                is_replaceable: false,
                ..config.clone()
            },
            mounts: Mutex::default(),
        }
    }

    /// Lends `capacity` bytes of `backing`, and returns as [`Donor::start`] does.
    ///
    /// A range of a file that is mounted here already gets a further id, and stays until each of
    /// its ids is unmounted. So a caller can replace a mount before it lets go of the old one.
    pub async fn mount(&self, backing: Backing, capacity: usize) -> Result<MountId, Error> {
        let id = MountId(random_id(), random_id());
        let range = range_of(&backing, capacity);
        let mount = |donor| Mount {
            id: Some(id),
            donor,
            range,
        };
        {
            let mut mounts = self.mounts.lock();
            mounts.retain(|it| it.id.is_some() || !it.donor.service.has_left());
            if mounts.len() >= MAX_MOUNTS {
                return Err(Error::TooManyMounts);
            }
            let is_staying = |it: &Mount| !it.donor.service.deadline.is_set();
            let is_same = |it: &&Mount| range.is_some() && it.range == range && is_staying(it);
            if let Some(donor) = mounts.iter().find(is_same).map(|it| it.donor.clone()) {
                mounts.push(mount(donor));
                return Ok(id);
            }
        }
        let config = Config {
            capacity,
            backing,
            ..self.config.clone()
        };
        let donor = Donor::start(self.engine.clone(), &self.master, config).await?;
        self.mounts.lock().push(mount(Arc::new(donor)));
        Ok(id)
    }

    /// Whether a mount lies in a file, or `None` if there is no such mount.
    pub fn is_file(&self, id: MountId) -> Option<bool> {
        let mounts = self.mounts.lock();
        Some(mounts.iter().find(|it| it.id == Some(id))?.range.is_some())
    }

    /// Takes mounts back, and passes over ids that name none.
    ///
    /// With no `grace`, their objects are dropped, and nothing touches their memory once this has
    /// returned. Otherwise it returns at once. They then take no more puts, hand their objects over,
    /// and leave at the end of `grace` (at most a day). Until then all their objects stay readable.
    pub async fn unmount(&self, ids: &[MountId], grace: Duration) {
        let mut leavers = Vec::new();
        {
            let mut mounts = self.mounts.lock();
            for mount in mounts.iter_mut() {
                if mount.id.take_if(|it| ids.contains(it)).is_some() {
                    leavers.push(mount.donor.clone());
                }
            }
            let kept = || mounts.iter().filter(|it| it.id.is_some());
            leavers.retain(|leaver| !kept().any(|it| Arc::ptr_eq(&it.donor, leaver)));
            // Under the lock, lest one of them get a further id.
            leavers.iter().for_each(|it| it.leave_after(grace));
        }
        if grace.is_zero() {
            hand_over(leavers, grace).await;
        }
    }

    /// Has every mount [hand its objects over](Donor::hand_over) and leave.
    pub async fn hand_over(&self, within: Duration) {
        let all = Vec::from_iter(self.mounts.lock().iter().map(|it| it.donor.clone()));
        hand_over(all, within).await;
    }
}

impl fmt::Debug for Mounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mounts")
            .field("count", &self.mounts.lock().len())
            .finish_non_exhaustive()
    }
}

/// All at once, so that none hands its objects to the next.
async fn hand_over(donors: Vec<Arc<Donor>>, within: Duration) {
    let leave = |donor: Arc<Donor>| async move { donor.hand_over(within).await };
    JoinSet::from_iter(donors.into_iter().map(leave))
        .join_all()
        .await;
}

/// `None` also for a file that is out of reach, which its donor then explains.
fn range_of(backing: &Backing, len: usize) -> Option<FileRangeId> {
    let Backing::File { path, offset } = backing else {
        return None;
    };
    let metadata = path.metadata().ok()?;
    Some(FileRangeId {
        device: metadata.dev(),
        inode: metadata.ino(),
        offset: *offset,
        len,
    })
}
