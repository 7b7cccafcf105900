//! Serving the subfolders whose donors have not come back.
//!
//! A master takes a disk's objects only from the donor whose id it bears. So an adopted subfolder gets
//! a donor of its own, with a little memory on the same engine. That adopted donor leaves when a
//! starting one asks for the subfolder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use transfer_engine::Engine;
use transfer_engine::metadata::MasterAddress;

use crate::disk::{self, Disk, ParentFolder};
use crate::service::{Service, ServiceHandle};
use crate::{Config, Error};

const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
const CLAIM_POLL: Duration = Duration::from_millis(100);

/// An adopted donor's memory, unless the adopter lends less or the disk has a longer object.
const ADOPTED_BYTES: usize = 64 << 20;

/// It has as long to hand that memory over as its adopter, within these bounds.
const SHORTEST_HAND_OVER: Duration = Duration::from_secs(1);
const LONGEST_HAND_OVER: Duration = Duration::from_secs(5);

/// Adopts the orphans beside the disk of `service` until that leaves. The result is cancelled once
/// their donors have left too.
pub(crate) fn start(service: &Service) -> CancellationToken {
    let ended = CancellationToken::new();
    let running = ended.clone().drop_guard();
    if let Some(folder) = service.disk_folder() {
        let adopter = Adopter {
            engine: service.engine.clone(),
            master: service.master.clone(),
            name: service.name.clone(),
            lent_bytes: service.lent_bytes(),
            service: service.handle(),
        };
        tokio::spawn(adopter.run(folder, running));
    }
    ended
}

/// The donor on whose behalf subfolders are adopted.
#[derive(Clone)]
struct Adopter {
    engine: Engine,
    master: MasterAddress,
    name: String,
    lent_bytes: usize,
    service: ServiceHandle,
}

impl Adopter {
    async fn run(self, folder: PathBuf, _running: DropGuard) {
        let mut adopted = JoinSet::new();
        tokio::select! {
            _ = self.leaving() => {}
            _ = self.search(&folder, &mut adopted) => {}
        }
        while adopted.join_next().await.is_some() {}
    }

    async fn search(&self, folder: &Path, adopted: &mut JoinSet<()>) -> Option<()> {
        let mut parent = ParentFolder::new(folder, &self.master.to_string());
        loop {
            let now = Instant::now().into_std();
            let search = spawn_blocking(move || (parent.orphans(now), parent));
            let orphans;
            (orphans, parent) = search.await.ok()?;
            if self.service.is_joined() {
                for subfolder in orphans {
                    adopted.spawn(self.clone().adopt(subfolder));
                }
            }
            while adopted.try_join_next().is_some() {}
            sleep(SEARCH_INTERVAL).await;
        }
    }

    async fn adopt(self, subfolder: PathBuf) {
        let donor = match self.start_donor(&subfolder).await {
            Ok(Some(donor)) => donor,
            Ok(None) => return,
            Err(error) => return tracing::warn!(%error, "cannot adopt a disk that has no donor"),
        };
        tracing::info!(folder = ?subfolder, "adopted a disk that has no donor");
        let within = tokio::select! {
            within = self.leaving() => within.clamp(SHORTEST_HAND_OVER, LONGEST_HAND_OVER),
            () = claimed(&subfolder) => LONGEST_HAND_OVER,
        };
        donor.deadline.set(within);
        donor.departure().await;
    }

    /// `None` if another donor was quicker, or the subfolder held nothing and is gone.
    async fn start_donor(&self, subfolder: &Path) -> Result<Option<ServiceHandle>, Error> {
        let opened = Disk::adopt(subfolder).await;
        let Some((disk, contents)) = opened.map_err(Error::disk(subfolder))? else {
            return Ok(None);
        };
        let Some(longest) = contents.manifest.copies().map(|it| it.len as usize).max() else {
            disk.delete().await.map_err(Error::disk(subfolder))?;
            return Ok(None);
        };
        let bytes = self.lent_bytes.min(ADOPTED_BYTES);
        let mut config = Config::new(bytes.max(longest.saturating_mul(2)));
        config.name = Some(format!("{}/{:x}", self.name, contents.donor));
        let (engine, master) = (self.engine.clone(), self.master.clone());
        let service = Service::allocate(engine, master, &config, Some((disk, contents))).await?;
        let donor = service.handle();
        tokio::spawn(service.run());
        Ok(Some(donor))
    }

    /// Resolves once the adopter is to leave, with the time that it has for that.
    async fn leaving(&self) -> Duration {
        tokio::select! {
            deadline = self.service.deadline.changed_from(None) => deadline - Instant::now(),
            _ = self.service.departure() => Duration::ZERO,
        }
    }
}

async fn claimed(subfolder: &Path) {
    loop {
        let path = subfolder.to_owned();
        match spawn_blocking(move || disk::is_claimed(&path)).await {
            Ok(false) => sleep(CLAIM_POLL).await,
            _ => return,
        }
    }
}
