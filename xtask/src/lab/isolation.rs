//! Places from which no other host can be reached, for programs that listen on every interface.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use anyhow::Result;

use super::Lab;
use crate::command::system_tool;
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

impl Lab {
    /// What [`run_in_guest`](Self::run_in_guest) needs.
    pub(crate) fn guest_packages() -> Vec<&'static str> {
        [packages::RDMA_TOOLS, packages::GUEST].concat()
    }

    /// Like [`run`](Self::run), but never on the host's own devices.
    pub(crate) fn run_in_guest(&self, command: &[OsString]) -> Result<u8> {
        let guest = Self {
            options: super::Options { ..self.options },
            host_devices: Vec::new(),
        };
        guest.run(command)
    }
}
