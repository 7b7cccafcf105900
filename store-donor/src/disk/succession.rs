//! A disk's passage to another process, in a time that depends little on how much it holds.

use std::fs::File;
use std::io;
use std::time::Duration;

use super::Disk;
use super::index::JournalIndex;
use crate::DiskConfig;

/// Donors that look for orphans take a free subfolder's lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A subfolder's journal, read while its donor still uses it.
pub(crate) struct JournalPreview {
    /// Its folder is the subfolder.
    config: DiskConfig,
    donor: u64,
    index: JournalIndex,
}

impl JournalPreview {
    /// It changes nothing in the subfolder.
    pub(crate) async fn read(config: DiskConfig, donor: u64) -> io::Result<Self> {
        let read = move || {
            // Open for writing, so that a process that may not write fails now.
            let path = config.folder.join("journal");
            let journal = File::options().read(true).write(true).open(path)?;
            let mut index = JournalIndex::default();
            index.update(&journal, donor, config.capacity, drop)?;
            Ok(Self {
                config,
                donor,
                index,
            })
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// Opens the subfolder, which its donor has [closed](Disk::close_for_successor) by now.
    pub(crate) async fn open(self) -> io::Result<Disk> {
        let opening = Disk::open_subfolder(self.config, LOCK_TIMEOUT, self.index);
        let (disk, contents) = opening.await?;
        if contents.donor != self.donor {
            disk.abandon();
            return Err(io::Error::other("its state is damaged"));
        }
        Ok(disk)
    }
}

impl Disk {
    /// Like [`close`](Self::close), but leaves the erasing to the next donor. The result holds the
    /// list of copies, which takes a while to drop.
    pub(crate) async fn close_for_successor(self) -> io::Result<impl Send + use<>> {
        let shared = self.shared.clone();
        self.close_erasing_for(Duration::ZERO)
            .await
            .map(|()| shared)
    }
}
