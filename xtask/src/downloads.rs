//! Other projects' software, installed once under the target folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cargo;

/// The folder `name`, which `install` fills anew unless it has already succeeded for `contents`.
pub(crate) fn installed(
    name: &str,
    contents: &[&str],
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = cargo::target_dir()?.join(name);
    let (receipt, contents) = (folder.join("installed.txt"), contents.join("\n"));
    if fs::read_to_string(&receipt).is_ok_and(|found| found == contents) {
        return Ok(folder);
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    eprintln!("Installing into {}:\n{contents}", folder.display());
    install(&folder)?;
    fs::write(receipt, contents)?;
    Ok(folder)
}
