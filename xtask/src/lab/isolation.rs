//! Places from which no other host can be reached, for programs that listen on every interface.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;

use super::Lab;
use crate::command::{CommandExt, system_tool};
use crate::packages;

/// What [`on_loopback`] needs.
pub(crate) const NAMESPACE: &[&str] = &["iproute2", "util-linux"];

/// `program` in a new network namespace that has only loopback.
pub(crate) fn on_loopback(program: impl AsRef<OsStr>) -> Command {
    let mut command = system_tool("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args([
        "--net",
        "sh",
        "-c",
        r#"ip link set lo up && exec "$@""#,
        "sh",
    ]);
    command.arg(program);
    command
}

/// Whether no interface is up but loopback and the cables of the guest.
pub(crate) fn is_isolated() -> Result<bool> {
    let links = system_tool("ip")
        .args(["-brief", "link", "show", "up"])
        .read()?;
    let mut names = links.lines().filter_map(|line| line.split(' ').next());
    Ok(names.all(|name| ["lo", "a0@b0", "b0@a0", "a1@b1", "b1@a1"].contains(&name)))
}

impl Lab {
    /// What [`in_guest`](Self::in_guest) needs.
    pub(crate) fn guest_packages() -> Vec<&'static str> {
        [packages::RDMA_TOOLS, packages::GUEST].concat()
    }

    /// This lab, but never on the host's own devices.
    pub(crate) fn in_guest(&self) -> Self {
        Self::new(self.options.in_guest())
    }
}
