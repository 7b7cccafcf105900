//! The moment at which a donor's task makes way for its successor's.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::{SHORTEST_SILENCE, Service, SessionError, fenced_epoch, link_token};
use crate::core::Core;
use crate::disk::Disk;
use crate::succession::{OfferedDisk, Pause, Predecessor, Released};

impl Service {
    /// Goes on where another process's donor has stopped. The clock of its core began at `started`.
    pub(crate) fn inherit(&mut self, id: u64, core: Core, started: Instant, disk: Option<Disk>) {
        (self.id, self.started, self.disk) = (id, started, disk);
        *self.core.lock() = core;
    }

    /// From now on it pauses for the successors that the result lets in.
    pub(crate) fn predecessor(&mut self) -> Arc<Predecessor> {
        let pauses;
        (pauses, self.pauses) = mpsc::channel(1);
        Arc::new(Predecessor {
            engine: self.engine.clone(),
            memory: self.fetcher.region().clone(),
            master: self.master.clone(),
            donor: self.id,
            segment_name: self.name.clone(),
            core: self.core.clone(),
            started: self.started,
            disk: self.disk.as_ref().map(OfferedDisk::of),
            pauses,
        })
    }

    /// Says whether the successor has taken over. If it has not, the session can go on.
    ///
    /// The master's connection stays open meanwhile, so that readers are still sent here.
    pub(super) async fn switch(
        &mut self,
        mut pause: Pause,
        guard: Duration,
    ) -> Result<bool, SessionError> {
        // The master must not give this donor up for a successor that hangs.
        let limit = guard.max(SHORTEST_SILENCE) / 2;
        let exported = timeout(limit, pause.finish_export(self.id)).await;
        if let Err(error) = exported.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!(%error, "a take-over failed, so this node goes on");
            return Ok(false);
        }

        self.fetcher.end_all().await;
        let offered = self.disk.as_ref().map(OfferedDisk::of);
        let _closed = match self.disk.take() {
            Some(disk) => {
                Some((disk.close_for_successor().await).map_err(|it| self.lose_disk(it))?)
            }
            None => None,
        };
        if let Err(error) = self.release(pause).await {
            self.take_back(offered).await?;
            return Err(SessionError::Successor(error));
        }
        // The master sends readers here until it hears from the successor.
        sleep(guard).await;
        Ok(true)
    }

    async fn take_back(&mut self, disk: Option<OfferedDisk>) -> Result<(), SessionError> {
        self.least_epoch = fenced_epoch(&self.engine);
        self.engine.take_over();
        if let Some(disk) = disk {
            let reopened = async { disk.preview(self.id).await?.open().await }.await;
            self.disk = Some(reopened.map_err(|it| self.lose_disk(it))?);
        }
        Ok(())
    }

    fn lose_disk(&mut self, error: io::Error) -> SessionError {
        self.abandon_disk();
        SessionError::Successor(error)
    }

    async fn release(&self, pause: Pause) -> io::Result<()> {
        // A fence is never lifted, so going on after it takes the master to another epoch.
        pause.check_waiting()?;
        let whole_epoch = self.core.lock().fence_of_epoch();
        let fenced = self.engine.fence_below(link_token(whole_epoch)).await;
        fenced.map_err(io::Error::other)?;
        self.engine.step_down();
        let released = Released {
            prepared: self.core.lock().prepared().cloned().collect(),
            seals: self.seals.read(),
        };
        pause.release(&released).await
    }
}
