//! The guest's kernel, modules and busybox: unpacked from Debian's packages, never installed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{CommandExt, system_tool};

/// Raise it when the contents change, so that older caches are left aside.
const FOLDER: &str = "kernel-3";

/// Soft-RoCE looks crc32 up by name when a device is made, so no dependency list has it.
const MODULES: [&str; 11] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
    "macvlan",
    "sch_netem",
    "tcp_diag",
    "crc32",
    "ib_uverbs",
    "rdma_rxe",
];

/// Returns a folder with `vmlinuz`, `busybox` and `modules/`, whose names sort in loading order.
pub(super) fn cached(cache: &Path) -> Result<PathBuf> {
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    let folder = cache.join(FOLDER);
    if !folder.exists() {
        eprintln!(
            "lab: fetching Debian's kernel, once, into {}",
            folder.display()
        );
        let scratch = tempfile::tempdir_in(cache)?;
        let picked = download(scratch.path())
            .and_then(|unpacked| pick(&unpacked))
            .context("cannot get the guest's kernel, which needs Debian's archive for amd64")?;
        fs::rename(picked, &folder)?;
    }
    Ok(folder)
}

fn download(scratch: &Path) -> Result<PathBuf> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guest runs the host's programs, and is x86-64"
    );
    // Package lists of our own are never stale, and updating them does not take root.
    fs::create_dir_all(scratch.join("lists/partial"))?;
    let apt = |program| {
        let mut command = Command::new(program);
        command.current_dir(scratch).env("LC_ALL", "C");
        command.arg(format!("-oDir::State::Lists={}/lists", scratch.display()));
        command.arg(format!("-oDir::Cache={}", scratch.display()));
        command.arg("-oAPT::Sandbox::User=root");
        command
    };
    if let Err(error) = apt("apt-get").arg("update").read() {
        eprintln!("warning: {error:#}");
    }
    let relations = apt("apt-cache")
        .args(["depends", "linux-image-amd64"])
        .read()?;
    let kernel = relations
        .split_whitespace()
        .find(|word| word.starts_with("linux-image-") && *word != "linux-image-amd64")
        .context("linux-image-amd64 names no kernel package")?;
    apt("apt-get")
        .args(["download", kernel, "busybox-static"])
        .read()?;

    let unpacked = scratch.join("unpacked");
    for entry in fs::read_dir(scratch)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            Command::new("dpkg-deb")
                .arg("--extract")
                .args([&path, &unpacked])
                .read()?;
        }
    }
    Ok(unpacked)
}

/// Moves the few files that the guest needs out of the packages' 400 MB.
fn pick(unpacked: &Path) -> Result<PathBuf> {
    let picked = unpacked.join("picked");
    fs::create_dir_all(picked.join("modules"))?;
    // Debian 13 has under /usr what Debian 12 has at the top.
    let base = match unpacked.join("lib/modules").exists() {
        true => unpacked.to_owned(),
        false => unpacked.join("usr"),
    };
    let release = fs::read_dir(base.join("lib/modules"))?
        .next()
        .context("no modules")??
        .file_name();
    let image = unpacked.join(format!("boot/vmlinuz-{}", release.display()));
    fs::copy(image, picked.join("vmlinuz"))?;
    fs::copy(base.join("bin/busybox"), picked.join("busybox"))?;

    system_tool("depmod")
        .arg("--basedir")
        .arg(&base)
        .arg(&release)
        .read()?;
    let plan = system_tool("modprobe")
        .args(["--config=/dev/null", "--show-depends", "--all", "--dirname"])
        .arg(&base)
        .arg("--set-version")
        .arg(&release)
        .args(MODULES)
        .read()?;
    let modules = plan.lines().filter_map(|line| line.strip_prefix("insmod "));
    for (order, module) in modules.map(|path| Path::new(path.trim_end())).enumerate() {
        // A module that several others need is listed for each, and has moved after the first.
        if let Some(name) = module.file_name().filter(|_| module.exists()) {
            fs::rename(
                module,
                picked.join(format!("modules/{order:03}-{}", name.display())),
            )?;
        }
    }
    Ok(picked)
}
