//! The end of a donor's task, once it has left its master or given up on it.

use std::time::Duration;

use store_protocol::Left;
use tokio::time::sleep;
use transfer_engine::FileRange;

use super::Service;
use super::offline_spill::OfflineSpill;
use crate::leaving::{Departure, JoinState};

impl Service {
    /// Gives the memory back. The engine may map something else at the same addresses later, so
    /// first every writer that knows them is fenced, and every reader's guard runs out.
    pub(super) async fn withdraw(mut self, left: Option<Left>, file: Option<FileRange>) {
        self.fetcher.end_all().await;
        let floor = left.map(|left| left.fence_below);
        let (whole_epoch, guarded_for) = {
            let core = self.core.lock();
            // With no word from the master, any token of its epoch may be in use here.
            let whole_epoch = (core.seen_epoch() > 0).then(|| core.fence_of_epoch());
            (whole_epoch, core.guarded_for(self.started.elapsed()))
        };
        let fenced = match floor.or(whole_epoch) {
            Some(floor) => self.fence_and_take_seals(floor).await,
            None => Ok(()),
        };
        let regions = [Some(self.fetcher.region()), self.seals.region()];
        let regions: Vec<_> = regions.into_iter().flatten().cloned().collect();
        let unregistered = self.engine.unregister(&regions).await;
        if let Err(error) = fenced.and(unregistered) {
            tracing::warn!(%error, "cannot withdraw the lent memory from the engine");
        }

        let lost_objects = match left {
            Some(left) => Some(left.lost_objects),
            None => self.spill_offline().await,
        };
        if let Some(disk) = self.disk.take() {
            disk.close().await;
        }

        drop(file);

        // `Donor::shutdown` returns here; only the addresses stay taken.
        self.state
            .send_replace(JoinState::Gone(Departure { lost_objects }));
        sleep(guarded_for).await;
    }

    /// Saves the memory to the disk, if there is one and time is left. Gives the objects lost.
    async fn spill_offline(&mut self) -> Option<u64> {
        let disk = self
            .disk
            .as_ref()
            .filter(|_| self.deadline.has_time_left())?;
        tracing::info!("no master answers; saving the memory to the disk");
        let mut offline = OfflineSpill::new(self.core.lock().copies(), self.evicts_from_disk);
        tokio::select! {
            () = offline.run(disk, self.fetcher.memory()) => {}
            () = self.deadline.overdue_by(Duration::ZERO) => {}
        }
        Some(offline.unsaved())
    }
}
