//! The end of a donor's task, once it has left its master or given up on it.

use std::time::Duration;

use store_protocol::{Id, Left};
use tokio::time::sleep;
use transfer_engine::FileRange;

use super::{Service, Standing, link_token};
use crate::departure::Departure;
use crate::rescue::Rescue;

impl Service {
    /// Gives the memory back. The engine may map something else at the same addresses later, so
    /// first every writer that knows them is fenced, and every reader's guard runs out.
    pub(super) async fn withdraw(mut self, left: Option<Left>, file: Option<FileRange>) {
        self.fetcher.end_all().await;
        let floor = left.map(|left| left.fence_below);
        let (seen_epoch, guarded_for) = {
            let ledger = self.ledger.lock();
            (
                ledger.seen_epoch(),
                ledger.guarded_for(self.started.elapsed()),
            )
        };
        // With no word from the master, any token of its epoch may be in use here.
        let whole_epoch = Id {
            epoch: seen_epoch.saturating_add(1),
            serial: 0,
        };
        let fenced = match floor.or((seen_epoch > 0).then_some(whole_epoch)) {
            Some(floor) => self.engine.fence_below(link_token(floor)).await,
            None => Ok(()),
        };
        let unregistered = self
            .engine
            .unregister(&[self.fetcher.region().clone()])
            .await;
        if let Err(error) = fenced.and(unregistered) {
            tracing::warn!(%error, "cannot withdraw the lent memory from the engine");
        }

        let lost_objects = match left {
            Some(left) => Some(left.lost_objects),
            None => self.rescue().await,
        };
        if let Some(disk) = self.disk.take() {
            disk.close().await;
        }

        drop(file);

        // `Donor::shutdown` returns here; only the addresses stay taken.
        self.standing
            .send_replace(Standing::Gone(Departure { lost_objects }));
        sleep(guarded_for).await;
    }

    /// Saves the memory to the disk, if there is one and time is left. Gives the objects lost.
    async fn rescue(&mut self) -> Option<u64> {
        let disk = self.disk.as_ref().filter(|_| self.notice.has_time_left())?;
        tracing::info!("no master answers; saving the memory to the disk");
        let mut rescue = Rescue::new(self.ledger.lock().copies());
        tokio::select! {
            () = rescue.run(disk, self.fetcher.memory()) => {}
            () = self.notice.overdue_by(Duration::ZERO) => {}
        }
        Some(rescue.unsaved())
    }
}
