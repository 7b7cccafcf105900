//! The flags that give a donor a disk.

use std::path::PathBuf;

use store_donor::DiskConfig;

use crate::units;

/// A disk is given out in blocks of this size.
pub(crate) const DISK_BLOCK: usize = 4 << 10;

#[derive(Debug, clap::Args)]
pub(crate) struct DiskFlags {
    /// A folder on an SSD, where objects go when the memory is full
    #[arg(long, value_name = "FOLDER", requires = "disk_capacity")]
    disk_dir: Option<PathBuf>,
    /// How much to keep there
    #[arg(long, value_name = "SIZE", requires = "disk_dir", value_parser = capacity)]
    disk_capacity: Option<usize>,
}

impl DiskFlags {
    pub(crate) fn config(&self) -> Option<DiskConfig> {
        Some(DiskConfig::new(
            self.disk_dir.as_ref()?,
            self.disk_capacity? as u64,
        ))
    }
}

fn capacity(text: &str) -> Result<usize, String> {
    let capacity = Some(units::size(text)?).filter(|&it| it >= DISK_BLOCK);
    capacity.ok_or_else(|| "give at least 4KiB; a bare number counts bytes".to_owned())
}
