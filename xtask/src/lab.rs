//! Runs a command where there are RDMA devices.

mod guest;
pub(crate) mod isolation;
mod kernel;

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::command::path_with_system_tools;
use crate::packages::{self, Installer};

pub(crate) const SIDE_A: &str = "KVFERRY_LAB_SIDE_A";
pub(crate) const SIDE_B: &str = "KVFERRY_LAB_SIDE_B";

/// The exit status of coreutils' `timeout` when the time is up.
const TIMED_OUT: u8 = 124;

/// Takes commands, each as a number and that many arguments of `env`. Runs all, and fails if any does.
const RUN_EACH: &str = r#"
    status=0
    while (($#)); do
        words=("${@:2:$1}")
        shift $(($1 + 1))
        echo "Running ${words[*]}"
        env "${words[@]}" || status=1
    done
    exit $status
"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    options: Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Lab")]
pub(crate) struct Options {
    /// Use the virtual machine even if the host has RDMA devices
    #[arg(long)]
    guest: bool,
    /// Give up after this long, such as 90s or 1h
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// The virtual machine's memory, in GiB
    #[arg(long, default_value_t = 4, value_name = "GIB", value_parser = clap::value_parser!(u16).range(1..))]
    memory: u16,
}

impl Options {
    pub(crate) fn in_guest(self) -> Self {
        Self {
            guest: true,
            ..self
        }
    }

    /// `program` in the lab, as a command whose output can be read.
    pub(crate) fn command(self, program: &Path) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("lab").args(self.guest.then_some("--guest"));
        command.arg(format!("--timeout={}ms", self.timeout.as_millis()));
        command.arg(format!("--memory={}", self.memory));
        command.arg("--").arg(program);
        Ok(command)
    }
}

/// Runs the user's command and returns its exit status.
pub(crate) fn run(args: Args, installer: &Installer) -> Result<u8> {
    let lab = Lab::new(args.options);
    installer.provide(&lab.packages())?;
    lab.run(&args.command)
}

pub(crate) struct Lab {
    options: Options,
    /// None means that the guest is used.
    host_devices: Vec<String>,
}

impl Lab {
    pub(crate) fn new(options: Options) -> Self {
        // A container sees the host's devices in sysfs even if it cannot open them.
        let host_devices = match !options.guest && Path::new("/dev/infiniband").exists() {
            true => active_devices(Path::new("/sys/class/infiniband")),
            false => Vec::new(),
        };
        Self {
            options,
            host_devices,
        }
    }

    pub(crate) fn is_guest(&self) -> bool {
        self.host_devices.is_empty()
    }

    pub(crate) fn packages(&self) -> Vec<&'static str> {
        match self.is_guest() {
            true => Self::guest_packages(),
            false => packages::RDMA_TOOLS.to_vec(),
        }
    }

    /// Fetches now what the first boot would.
    pub(crate) fn download(&self) -> Result<()> {
        if self.is_guest() {
            kernel::cached(&guest::cache()?)?;
        }
        Ok(())
    }

    /// One boot for all of `commands`, each of which is the arguments of an `env`.
    pub(crate) fn each(&self, commands: Vec<Vec<OsString>>) -> Result<Command> {
        let mut bash = self.options.command("bash".as_ref())?;
        bash.args(["-c", RUN_EACH, "lab"]);
        for words in commands {
            bash.arg(words.len().to_string()).args(words);
        }
        Ok(bash)
    }

    /// Runs `command` in the current folder, without input, and returns its exit status.
    pub(crate) fn run(&self, command: &[OsString]) -> Result<u8> {
        let status = match self.is_guest() {
            true => guest::run(command, &self.options)?,
            false => self.run_on_host(command)?,
        };
        if status == TIMED_OUT {
            let timeout = humantime::format_duration(self.options.timeout);
            eprintln!("lab: out of time; the limit (--timeout) is {timeout}");
        }
        Ok(status)
    }

    fn run_on_host(&self, command: &[OsString]) -> Result<u8> {
        // The cabling is unknown, but every device reaches itself.
        let sides = [SIDE_A, SIDE_B].map(|side| {
            (
                side,
                std::env::var(side).unwrap_or_else(|_| self.host_devices.join(",")),
            )
        });
        eprintln!(
            "lab: using the host's devices, {} against {}",
            sides[0].1, sides[1].1
        );
        let mut limited = with_deadline(self.options.timeout);
        limited
            .args(command)
            .envs(sides)
            .env("PATH", path_with_system_tools());
        exit_status(limited.status().context("cannot run `timeout`")?)
    }
}

/// A prefix for a command that is to end at the deadline, or as soon as xtask does.
fn with_deadline(timeout: Duration) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig=TERM", "timeout", "--kill-after=10"]);
    command
        .arg(timeout.as_secs_f64().to_string())
        .stdin(std::process::Stdio::null());
    command
}

/// The status as a shell reports it.
fn exit_status(status: std::process::ExitStatus) -> Result<u8> {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.context("the command has not ended")?.try_into()?)
}

fn active_devices(sysfs: &Path) -> Vec<String> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let is_active = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.trim() == "4: ACTIVE")
    };
    let mut devices: Vec<_> = entries(sysfs)
        .filter(|device| entries(&device.path().join("ports")).any(is_active))
        .map(|device| device.file_name().to_string_lossy().into_owned())
        .collect();
    devices.sort();
    devices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devices_with_an_active_port_are_used() -> Result<()> {
        let sysfs = tempfile::tempdir()?;
        for (port, state) in [
            ("mlx5_2/ports/1", "1: DOWN\n"),
            ("mlx5_2/ports/2", "4: ACTIVE\n"),
            ("mlx5_1/ports/1", "2: INIT\n"),
            ("mlx5_0/ports/1", "4: ACTIVE\n"),
        ] {
            let port = sysfs.path().join(port);
            fs::create_dir_all(&port)?;
            fs::write(port.join("state"), state)?;
        }
        assert_eq!(active_devices(sysfs.path()), ["mlx5_0", "mlx5_2"]);
        assert!(active_devices(&sysfs.path().join("absent")).is_empty());
        Ok(())
    }
}
