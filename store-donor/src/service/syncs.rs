//! The syncs of its disk that one connection's master has asked a donor for.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use store_protocol::Synced;
use tokio::time::timeout;

use crate::disk::Disk;

/// A disk that takes longer than this counts as failed.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);

type Syncing = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// One is under way at a time, and the next covers all that were asked for meanwhile.
#[derive(Default)]
pub(super) struct Syncs {
    /// Each with the sequence number of the orders that it covers.
    running: Option<(u64, Syncing)>,
    wanted: Option<u64>,
}

impl Syncs {
    pub(super) fn request(&mut self, sequence: u64) {
        self.wanted = Some(sequence);
    }

    /// Disowns the syncs of a connection that has ended. One that hangs is still noticed.
    pub(super) fn reset(&mut self) {
        self.wanted = None;
        self.running
            .iter_mut()
            .for_each(|(sequence, _)| *sequence = 0);
    }

    /// Starts the sync that is wanted, unless one is under way.
    pub(super) fn start(&mut self, disk: Option<&Disk>) {
        if let Some(sequence) = self.wanted.take_if(|_| self.running.is_none()) {
            let sync = disk.map(|it| timeout(SYNC_TIMEOUT, it.sync()));
            let sync = async {
                match sync {
                    Some(sync) => sync.await?,
                    None => Ok(()),
                }
            };
            self.running = Some((sequence, Box::pin(sync)));
        }
    }

    /// The end of the sync under way, if there is one. Dropping this future loses nothing.
    pub(super) async fn next(&mut self) -> Option<io::Result<Synced>> {
        let outcome = self.running.as_mut()?.1.as_mut().await;
        let (sequence, _) = self.running.take()?;
        Some(outcome.map(|()| Synced { sequence }))
    }
}
