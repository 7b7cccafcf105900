//! One boot of the Soft-RoCE guest.
//!
//! The guest can write to one folder of the host. The command goes in, and its output and status
//! come back, as files there. Words are separated by NUL, so no shell ever parses them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Options, SIDE_A, SIDE_B, TIMED_OUT, exit_status, kernel, with_deadline};
use crate::cargo;
use crate::command::{CommandExt, path_with_system_tools};

/// Beginnings of the names of the variables that the guest inherits.
const INHERITED: [&str; 6] = ["HOME", "KVFERRY_", "LANG", "MC_", "PROPTEST_", "RUST_"];

const RELAY_INTERVAL: Duration = Duration::from_millis(50);

/// The folder of the kernel, and of the files of each boot.
pub(super) fn cache() -> Result<PathBuf> {
    let cache = cargo::target_dir()?.join("lab");
    fs::create_dir_all(&cache)?;
    Ok(cache)
}

pub(super) fn run(command: &[OsString], options: &Options) -> Result<u8> {
    let cache = cache()?;
    let kernel = kernel::cached(&cache)?;
    let exchange = tempfile::Builder::new()
        .prefix("boot-")
        .tempdir_in(&cache)?;
    let exchange = exchange.path();

    write_initramfs(&kernel, exchange)?;
    fs::write(exchange.join("job.sh"), include_str!("job.sh"))?;
    write_words(&exchange.join("command"), command)?;
    write_words(&exchange.join("variables"), &variables()?)?;
    let mut stdout = File::create_new(exchange.join("stdout"))?;
    let mut stderr = File::create_new(exchange.join("stderr"))?;

    let mut qemu = qemu(&kernel, options)
        .current_dir(exchange)
        .spawn()
        .context("cannot start QEMU")?;
    let ended = loop {
        let ended = qemu.try_wait()?;
        io::copy(&mut stdout, &mut io::stdout())?;
        io::stdout().flush()?;
        io::copy(&mut stderr, &mut io::stderr())?;
        match ended {
            Some(status) => break exit_status(status)?,
            None => std::thread::sleep(RELAY_INTERVAL),
        }
    };
    if ended == TIMED_OUT {
        return Ok(TIMED_OUT);
    }
    let read = |name| fs::read_to_string(exchange.join(name)).unwrap_or_default();
    read("status").trim().parse().ok().with_context(|| {
        format!(
            "the guest stopped before the command ended; its console:\n{}",
            read("console")
        )
    })
}

/// Paths in QEMU's options are relative, since a comma in them would start another option.
fn qemu(kernel: &Path, options: &Options) -> Command {
    let mut qemu = with_deadline(options.timeout);
    qemu.args([
        "qemu-system-x86_64",
        "-nodefaults",
        "-no-user-config",
        "-no-reboot",
    ]);
    qemu.args(["-accel", "tcg,thread=multi", "-cpu", "max", "-smp", "2"]);
    qemu.args(["-m", &format!("{}G", options.memory)]);
    qemu.args([
        "-nic",
        "none",
        "-display",
        "none",
        "-serial",
        "file:console",
    ]);
    qemu.arg("-kernel")
        .arg(kernel.join("vmlinuz"))
        .args(["-initrd", "initramfs"]);
    qemu.args([
        "-append",
        "console=ttyS0 quiet panic=-1 mitigations=off numa=fake=2",
    ]);
    qemu.args([
        "-virtfs",
        "local,mount_tag=host,path=/,readonly=on,multidevs=remap,security_model=none",
    ]);
    qemu.args([
        "-virtfs",
        "local,mount_tag=exchange,path=.,security_model=none",
    ]);
    qemu
}

fn write_initramfs(kernel: &Path, exchange: &Path) -> Result<()> {
    let tree = exchange.join("tree");
    fs::create_dir(&tree)?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::copy(kernel.join("busybox"), tree.join("busybox"))?;
    let mut names = String::from("init\nbusybox\n");
    for module in fs::read_dir(kernel.join("modules"))? {
        let module = module?;
        fs::copy(module.path(), tree.join(module.file_name()))?;
        names += &format!("{}\n", module.file_name().display());
    }
    fs::write(exchange.join("names"), names)?;
    Command::new(kernel.join("busybox"))
        .args(["cpio", "-o", "-H", "newc"])
        .current_dir(&tree)
        .stdin(File::open(exchange.join("names"))?)
        .stdout(File::create(exchange.join("initramfs"))?)
        .read()?;
    // Ctrl-C leaves the folder behind, so keep it small.
    Ok(fs::remove_dir_all(tree)?)
}

fn variables() -> Result<Vec<OsString>> {
    let inherited = std::env::vars_os().filter(|(name, _)| {
        INHERITED
            .iter()
            .any(|start| name.as_bytes().starts_with(start.as_bytes()))
    });
    let own = [
        ("PATH", path_with_system_tools()),
        ("KVFERRY_LAB_FOLDER", std::env::current_dir()?.into()),
        ("KVFERRY_LAB_GUEST", "1".into()),
        (SIDE_A, "rxe_a0,rxe_a1".into()),
        (SIDE_B, "rxe_b0,rxe_b1".into()),
    ];
    let all = inherited.chain(own.map(|(name, value)| (name.into(), value)));
    Ok(all
        .map(|(name, value)| [name, value].join(OsStr::new("=")))
        .collect())
}

fn write_words(path: &Path, words: &[OsString]) -> io::Result<()> {
    let terminated = words.iter().flat_map(|word| [word.as_bytes(), b"\0"]);
    fs::write(path, terminated.collect::<Vec<_>>().concat())
}
