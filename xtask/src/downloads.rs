//! Other projects' software, installed once under the target folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cargo;
use crate::command::CommandExt;

/// The virtual environment `name`, with what `pip install` makes of `arguments`.
pub(crate) fn wheels(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    installed(name, arguments, |venv| {
        Command::new("python3")
            .args(["-m", "venv"])
            .arg(venv)
            .run()?;
        Command::new(venv.join("bin/python"))
            .args(["-m", "pip", "install", "--quiet", "--only-binary=:all:"])
            .args(arguments)
            .run()
    })
}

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
