//! A disk's passage to another process, in a time that depends little on how much it holds.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::listing::Listing;
use super::{Bounds, Disk};

/// Donors that look for orphans take a free subfolder's lock for a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// A subfolder's journal, read while its donor still uses it.
pub(crate) struct Preview {
    subfolder: PathBuf,
    donor: u64,
    bounds: Bounds,
    listing: Listing,
}

impl Preview {
    /// It changes nothing in the subfolder.
    pub(crate) async fn read(subfolder: PathBuf, donor: u64, bounds: Bounds) -> io::Result<Self> {
        let read = move || {
            // Open for writing, so that a process that may not write fails now.
            let journal =
                (File::options().read(true).write(true)).open(subfolder.join("journal"))?;
            let mut listing = Listing::default();
            listing.update(&journal, donor, bounds.capacity)?;
            Ok(Self {
                subfolder,
                donor,
                bounds,
                listing,
            })
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// Opens the subfolder, which its donor has [closed](Disk::close_for_successor) by now.
    pub(crate) async fn open(self) -> io::Result<Disk> {
        let opening =
            Disk::open_subfolder(&self.subfolder, self.bounds, LOCK_PATIENCE, self.listing);
        let (disk, legacy) = opening.await?;
        if legacy.donor != self.donor {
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
        let shelf = self.shelf.clone();
        self.close_erasing_for(Duration::ZERO).await.map(|()| shelf)
    }
}
