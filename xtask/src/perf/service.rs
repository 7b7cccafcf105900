//! The processes that a measurement runs against.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use super::Plan;
use crate::command::CommandExt;

/// Long enough for the lab's emulated CPUs.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A process that serves until it is dropped.
pub(super) struct Service {
    process: Child,
    log: NamedTempFile,
}

impl Service {
    pub(super) fn spawn(mut command: Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        // With this a `kvferry` ends when its input closes, and so never outlives this program.
        command.env("KVFERRY_CHILD", "1").stdin(Stdio::piped());
        command
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?);
        let process = command
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { process, log })
    }

    /// Starts a program that says where it listens, and gives that address too.
    pub(super) fn listening(command: Command) -> Result<(Self, String)> {
        let mut service = Self::spawn(command)?;
        let address = service.wait_for(|log| {
            let (address, _) = log
                .split_once("listening on ")?
                .1
                .split_once([' ', ',', '\n'])?;
            Some(address.to_owned())
        })?;
        Ok((service, address))
    }

    pub(super) fn master(plan: &Plan) -> Result<(Self, String)> {
        Self::listening(
            plan.programs
                .kvferry("master --rpc_port=0 --metrics_port=0"),
        )
    }

    pub(super) fn donor(plan: &Plan, master: &str) -> Result<Self> {
        let mut node = plan.programs.kvferry("node --capacity=512MiB");
        node.args(["--master", master, "--protocol", &plan.protocol]);
        Ok(Self::listening(node)?.0)
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Calls `ready` with the output so far, until it gives something.
    pub(super) fn wait_for<T>(&mut self, ready: impl Fn(&str) -> Option<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            // Asked first, so that the last words of a process that has ended are read.
            let has_ended = self.process.try_wait()?.is_some();
            let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
            if let Some(value) = ready(&log) {
                return Ok(value);
            }
            if has_ended || started.elapsed() > TIMEOUT {
                bail!("a program failed or hangs:\n{log}");
            }
            thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs a program whose last line of output is JSON.
pub(super) fn report_of<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = command.read()?;
    let json = output.lines().last().unwrap_or_default();
    serde_json::from_str(json).with_context(|| format!("cannot read the report {output:?}"))
}
