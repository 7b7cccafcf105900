//! The Debian packages that each task needs, and their installation.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::command::CommandExt;

/// For the `rdma` feature, whose bindings come from a configured rdma-core, and for `etcd`.
pub(crate) const BUILD: &[&str] = &[
    "build-essential",
    "clang",
    "cmake",
    "ibverbs-providers",
    "libclang-dev",
    "libibverbs-dev",
    "libnl-3-dev",
    "libnl-route-3-dev",
    "libprotobuf-dev",
    "pkg-config",
    "protobuf-compiler",
    "python3",
];
pub(crate) const SERVERS: &[&str] = &[
    "curl",
    "etcd-server",
    "openssl",
    "prometheus",
    "redis-server",
];
pub(crate) const BROWSER: &[&str] = &["chromium"];
pub(crate) const REDIS: &[&str] = &["redis-server"];
pub(crate) const RDMA_TOOLS: &[&str] = &["ibverbs-providers", "ibverbs-utils", "iproute2"];
pub(crate) const PERFTEST: &[&str] = &["perftest"];
pub(crate) const GUEST: &[&str] = &["kmod", "qemu-system-x86"];
/// What installs Mooncake's wheel, and the libraries that it does not bundle.
pub(crate) const MOONCAKE: &[&str] = &["libcurl4", "libibverbs1", "libnuma1", "python3-venv"];
pub(crate) const PYTHON: &[&str] = &["python3", "python3-venv"];
pub(crate) const TORCH: &[&str] = &["python3-numpy", "python3-torch"];
pub(crate) const GIT: &[&str] = &["git"];
pub(crate) const ALL: &[&[&str]] = &[
    BUILD, SERVERS, BROWSER, RDMA_TOOLS, GUEST, MOONCAKE, PYTHON, TORCH, GIT, PERFTEST,
];

pub(crate) struct Installer {
    /// Whether the user has agreed in advance.
    pub(crate) yes: bool,
}

impl Installer {
    /// Like [`install`](Self::install), but trusts a machine without dpkg to have what it takes.
    pub(crate) fn provide(&self, packages: &[&str]) -> Result<()> {
        if is_debian() || packages.is_empty() {
            return self.install(packages);
        }
        eprintln!(
            "This is not Debian. Going on as if it had: {}",
            distinct(packages).join(" ")
        );
        Ok(())
    }

    /// Installs those of `packages` that are missing, naming them first.
    pub(crate) fn install(&self, packages: &[&str]) -> Result<()> {
        if packages.is_empty() {
            return Ok(());
        }
        ensure!(
            is_debian(),
            "this is not Debian; install your system's equivalents of: {}",
            distinct(packages).join(" ")
        );
        let listing = Command::new("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
            .read()?;
        let missing = missing(packages, &listing);
        if missing.is_empty() {
            return Ok(());
        }

        let names = missing.join(" ");
        eprintln!("These Debian packages are missing: {names}");
        warn_of_services(&missing);
        self.apt_install(&missing).with_context(|| {
            format!(
                "packages are missing (as root: apt-get install --no-install-recommends {names})"
            )
        })
    }

    fn apt_install(&self, packages: &[&str]) -> Result<()> {
        let can_ask = !self.yes && has_terminal();
        if !is_root() && !self.yes {
            ensure!(
                can_ask,
                "there is no terminal to ask on; --yes allows the use of sudo"
            );
            confirm("Install them with sudo?")?;
        }
        // One unreachable repository fails the update, and need not be the one with our packages.
        if let Err(error) = apt_get().arg("update").read() {
            eprintln!("warning: {error:#}");
        }

        let install = ["install", "--yes", "--no-install-recommends"];
        let plan = apt_get()
            .args(install)
            .arg("--simulate")
            .args(packages)
            .read()?;
        let removed = removals(&plan);
        if !removed.is_empty() {
            eprintln!(
                "They conflict with these, which apt will remove: {}",
                removed.join(" ")
            );
            if can_ask {
                confirm("Go on?")?;
            }
        }
        eprintln!("Installing them.");
        apt_get()
            .args(install)
            .args(packages)
            .stdout(io::stderr())
            .read()
            .map(drop)
    }
}

fn is_debian() -> bool {
    Command::new("dpkg-query").arg("--version").read().is_ok()
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// apt-get as root, with nothing that waits for an answer that cannot come.
fn apt_get() -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command
            .args((!has_terminal()).then_some("--non-interactive"))
            .arg("env");
    }
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command.args([
        "-o",
        "DPkg::Lock::Timeout=300",
        "-o",
        "Dpkg::Options::=--force-confold",
    ]);
    command.stdin(Stdio::null());
    command
}

fn confirm(question: &str) -> Result<()> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        matches!(&*answer.trim().to_lowercase(), "y" | "yes"),
        "declined"
    );
    Ok(())
}

fn warn_of_services(missing: &[&str]) {
    let services: Vec<_> = missing
        .iter()
        .filter(|package| SERVERS.contains(package))
        .map(|&package| {
            if package == "etcd-server" {
                "etcd"
            } else {
                package
            }
        })
        .collect();
    if !services.is_empty() {
        eprintln!(
            "Debian starts the servers among them as system services. The tests start their own, \
             so you can turn those off: systemctl disable --now {}",
            services.join(" ")
        );
    }
}

fn missing<'a>(wanted: &[&'a str], listing: &str) -> Vec<&'a str> {
    let installed: Vec<_> = listing
        .lines()
        .filter_map(|line| line.strip_prefix("installed "))
        .collect();
    let mut missing = distinct(wanted);
    missing.retain(|package| !installed.contains(package));
    missing
}

fn distinct<'a>(packages: &[&'a str]) -> Vec<&'a str> {
    Vec::from_iter(BTreeSet::from_iter(packages.iter().copied()))
}

fn removals(plan: &str) -> Vec<&str> {
    plan.lines()
        .filter_map(|line| line.strip_prefix("Remv ")?.split(' ').next())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fully_installed_package_counts() {
        let listing =
            "installed git\nconfig-files kmod\nhalf-installed cmake\ninstalled clang-14\n";
        let wanted = ["kmod", "git", "clang", "cmake", "kmod"];
        assert_eq!(missing(&wanted, listing), ["clang", "cmake", "kmod"]);
    }

    #[test]
    fn a_plan_names_what_it_removes() {
        let plan = "Remv qemu-utils [1:10.0.2]\nInst kmod (30 Debian:12)\nConf kmod (30)\n";
        assert_eq!(removals(plan), ["qemu-utils"]);
    }
}
