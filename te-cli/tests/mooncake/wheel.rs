//! The programs of Mooncake's wheel. They listen on every interface and default to LAN addresses,
//! so this is the only way to start one, and it refuses where another host could be reached.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use te_testkit::lab;

const HINT: &str = "run this test with `cargo xtask test mooncake`";

/// Both ends of each lie inside the guest.
const GUEST_CABLES: [&str; 4] = ["a0", "a1", "b0", "b1"];

/// The interpreter that can import `mooncake`.
pub(crate) fn python() -> Command {
    confined(&virtual_environment().join("bin/python"))
}

/// A native program. The command of the same name runs it as a child, which would outlive a kill.
pub(crate) fn program(name: &str) -> Command {
    let package = fs::read_dir(virtual_environment().join("lib"))
        .unwrap()
        .map(|version| version.unwrap().path().join("site-packages/mooncake"))
        .find(|package| package.exists())
        .unwrap_or_else(|| panic!("Mooncake is not installed; {HINT}"));
    confined(&package.join(name))
}

fn virtual_environment() -> PathBuf {
    env::var_os("KVFERRY_MOONCAKE_VENV")
        .unwrap_or_else(|| panic!("KVFERRY_MOONCAKE_VENV is not set; {HINT}"))
        .into()
}

fn confined(program: &Path) -> Command {
    let links = Command::new("ip")
        .args(["-brief", "link", "show", "up"])
        .output()
        .expect("`ip` comes with Debian's package iproute2");
    assert!(links.status.success(), "cannot list the interfaces");
    let links = String::from_utf8_lossy(&links.stdout);
    let ways_out = ways_out(&links, lab::is_guest());
    assert!(
        ways_out.is_empty(),
        "not starting Mooncake, which would listen on {ways_out:?}; {HINT}"
    );

    let mut command = Command::new(program);
    // The caller's proxies and Mooncake settings must not change what is tested.
    command.env_clear().env("MC_TCP_BIND_ADDRESS", "127.0.0.1");
    if !lab::is_guest() {
        // A network namespace does not hide the host's RDMA devices.
        command.env("MC_FORCE_TCP", "1");
    }
    command
}

/// The interfaces in the output of `ip -brief link` that may lead to another host.
fn ways_out(links: &str, is_guest: bool) -> Vec<&str> {
    let names = links
        .lines()
        .filter_map(|line| line.split([' ', '@']).next());
    names
        .filter(|&name| name != "lo" && !(is_guest && GUEST_CABLES.contains(&name)))
        .collect()
}

#[test]
fn only_loopback_and_the_cables_of_the_guest_are_no_way_out() {
    let loopback = "lo               UNKNOWN        00:00:00:00:00:00 <LOOPBACK,UP>\n";
    let cable = format!("{loopback}b0@a0            UP             02:00:00:00:00:01 <UP>\n");
    let card = format!("{cable}eth0             UP             02:00:00:00:00:02 <UP>\n");
    assert!(ways_out(loopback, false).is_empty() && ways_out(&cable, true).is_empty());
    assert_eq!(ways_out(&cable, false), ["b0"]);
    assert_eq!(ways_out(&card, true), ["eth0"]);
}
