//! The flags that give a donor a disk.

use std::path::PathBuf;

use store_donor::DiskConfig;

use crate::units;

#[derive(Debug, clap::Args)]
pub(crate) struct DiskFlags {
    /// A folder on an SSD, where objects go when the memory is full
    #[arg(long, value_name = "FOLDER", requires = "disk_capacity")]
    disk_dir: Option<PathBuf>,
    /// How much to keep there
    #[arg(long, value_name = "SIZE", requires = "disk_dir", value_parser = units::size)]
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
