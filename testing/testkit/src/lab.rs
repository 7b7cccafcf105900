//! The RDMA devices that `cargo xtask lab` provides. Device `i` of side A reaches device `i` of side B.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::Process;

/// The devices of side A: `rxe_a0` and `rxe_a1` in the guest.
pub fn side_a() -> Vec<String> {
    devices("KVFERRY_LAB_SIDE_A")
}

/// The devices of side B: `rxe_b0` and `rxe_b1` in the guest.
pub fn side_b() -> Vec<String> {
    devices("KVFERRY_LAB_SIDE_B")
}

/// Whether this is the Soft-RoCE guest, whose cables (`a0`–`b0`, `a1`–`b1`) a test may cut.
pub fn is_guest() -> bool {
    std::env::var_os("KVFERRY_LAB_GUEST").is_some()
}

/// Loses every packet that side A sends on the guest's first cable, until it is dropped.
#[derive(Debug)]
pub struct PulledCable(Child);

impl PulledCable {
    /// A host's cables are left alone.
    pub fn in_guest() -> Option<Self> {
        is_guest().then(|| {
            // Started beforehand, since that can take the guest seconds.
            let mut mender = Command::new("tc");
            let mender = mender.args(["-batch", "-"]).stdin(Stdio::piped()).spawn();
            let mut pull = Command::new("tc");
            pull.args("qdisc add dev a0 root netem loss 100%".split(' '));
            Process::output_of(pull, "iproute2");
            Self(mender.unwrap())
        })
    }
}

impl Drop for PulledCable {
    fn drop(&mut self) {
        writeln!(self.0.stdin.take().unwrap(), "qdisc del dev a0 root").unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

/// The kernel's count of this process's queue pairs.
pub fn queue_pairs() -> usize {
    queue_pairs_of(std::process::id())
}

/// The kernel's count of the queue pairs of the process `id`.
///
/// The kernel knows a resource by the thread that made it. A queue pair counts while that thread
/// lives, or the one that made its protection domain.
pub fn queue_pairs_of(id: u32) -> usize {
    let is_ours =
        |resource: &Value| Path::new(&format!("/proc/{id}/task/{}", resource["pid"])).exists();
    let domains: Vec<_> = resources("pd").into_iter().filter(is_ours).collect();
    let in_our_domain = |qp: &Value| {
        domains
            .iter()
            .any(|pd| pd["ifname"] == qp["ifname"] && pd["pdn"] == qp["pdn"])
    };
    resources("qp")
        .iter()
        .filter(|qp| is_ours(qp) || in_our_domain(qp))
        .count()
}

fn resources(kind: &str) -> Vec<Value> {
    let mut command = Command::new("rdma");
    command.args(["--json", "resource", "show", kind]);
    let listing = Process::output_of(command, "iproute2");
    serde_json::from_str(&listing).unwrap_or_else(|error| panic!("{error} in {listing}"))
}

fn devices(variable: &str) -> Vec<String> {
    let names = std::env::var(variable).unwrap_or_else(|_| {
        panic!(
            "{variable} is not set: this test needs RDMA devices; \
             run it with `cargo xtask test lab` or `cargo xtask lab -- COMMAND`"
        )
    });
    names.split(',').map(str::to_owned).collect()
}
