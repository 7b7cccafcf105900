//! The folder in which a master keeps its state, and what can befall it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const OWNER_WRITES: u32 = 0o200;

/// A folder for `XDG_STATE_HOME`.
#[derive(Debug)]
pub struct StateHome(TempDir);

impl StateHome {
    /// An empty one.
    pub fn create() -> Self {
        Self(TempDir::with_prefix("state-").expect("a folder for the state"))
    }

    /// A command for `program` that has this folder and no other variable.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&program);
        if mode(self.0.path()) & OWNER_WRITES == 0 {
            // In a user namespace, permissions hold for root too. Ports must still know their user.
            command = Command::new("unshare");
            command.arg("--map-user=1000").arg(program);
        }
        command.env_clear().env("XDG_STATE_HOME", self.0.path());
        command
    }

    /// Leaves it empty and writable.
    pub fn erase(&self) {
        self.set_writable(true);
        fs::remove_dir_all(self.0.path()).expect("the state can be deleted");
        fs::create_dir(self.0.path()).expect("the folder can be made anew");
    }

    /// Decides whether later commands can change it. They can read it either way.
    pub fn set_writable(&self, is_writable: bool) {
        set_writable(self.0.path(), is_writable);
    }
}

impl Drop for StateHome {
    fn drop(&mut self) {
        self.set_writable(true);
    }
}

fn set_writable(path: &Path, is_writable: bool) {
    let mode = mode(path) & !OWNER_WRITES | if is_writable { OWNER_WRITES } else { 0 };
    fs::set_permissions(path, Permissions::from_mode(mode)).expect("the state is ours");
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        set_writable(&entry.path(), is_writable);
    }
}

fn mode(path: &Path) -> u32 {
    let metadata = fs::metadata(path).expect("the state is there");
    metadata.permissions().mode()
}
