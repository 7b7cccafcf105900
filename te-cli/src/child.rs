use std::{env, ffi::OsString, io, process::Stdio, thread, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{self, Command},
    sync::oneshot,
    time::timeout,
};

use crate::logging::LogFlags;

/// Starts the line that says where a command serves. Mooncake's scripts look for these words.
pub(crate) const READY: &str = "listening on ";
/// Set for a process that another `kvferry` started, whose standard input is a pipe from there.
pub(crate) const CHILD_VARIABLE: &str = "KVFERRY_CHILD";
/// Long enough to register many gigabytes.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts this program again.
#[derive(Debug)]
pub(crate) struct Launcher {
    words: Vec<OsString>,
    /// This process's own.
    args: Vec<OsString>,
    log_flag: &'static str,
}

impl Launcher {
    /// If there are no `words` to start it with, its own executable does.
    pub(crate) fn new(words: Vec<OsString>, args: Vec<OsString>, log: &LogFlags) -> Self {
        let log_flag = log.for_child();
        Self {
            words,
            args,
            log_flag,
        }
    }

    /// The command for `kvferry SUBCOMMAND`, which logs only warnings unless told otherwise.
    pub(crate) fn command(&self, subcommand: &str) -> Result<Command> {
        let mut command = self.program()?;
        command
            .args([subcommand, self.log_flag])
            .env(CHILD_VARIABLE, "1");
        if env::var_os("KVFERRY_LOG").is_none() {
            command.env("KVFERRY_LOG", "warn");
        }
        Ok(command)
    }

    /// The command that runs this process's command line again.
    pub(crate) fn again(&self) -> Result<Command> {
        let mut command = self.program()?;
        command.args(self.args.iter().skip(1));
        Ok(command)
    }

    /// The Python interpreter that this program runs inside, if any.
    pub(crate) fn python(&self) -> Option<Command> {
        self.words.first().map(Command::new)
    }

    fn program(&self) -> Result<Command> {
        let mut command = match self.words.first() {
            Some(program) => Command::new(program),
            None => Command::new(env::current_exe().context("cannot find this program")?),
        };
        command.args(self.words.iter().skip(1));
        Ok(command)
    }
}

/// Another process of this program, which never outlives this one.
#[derive(Debug)]
pub(crate) struct Child {
    process: process::Child,
    pub(crate) address: String,
}

impl Child {
    /// Returns once the process is serving.
    pub(crate) async fn start(role: &str, mut command: Command) -> Result<Self> {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut process = command
            .spawn()
            .with_context(|| format!("cannot start the {role}"))?;
        Ok(Self {
            address: await_ready(role, &mut process).await?,
            process,
        })
    }

    /// Lets the process withdraw its records. One that takes too long is killed.
    pub(crate) async fn stop(mut self) {
        // Waiting closes its standard input, which tells it to stop.
        let _ = timeout(STOP_TIMEOUT, self.process.wait()).await;
    }
}

/// Returns the address that the process says it listens on.
pub(crate) async fn await_ready(role: &str, process: &mut process::Child) -> Result<String> {
    let stdout = process.stdout.as_mut().context("the child has no output")?;
    let line = timeout(START_TIMEOUT, BufReader::new(stdout).lines().next_line()).await;
    let line =
        line.with_context(|| format!("the {role} is not ready after {START_TIMEOUT:?}"))??;
    let address = line.as_deref().and_then(|line| line.strip_prefix(READY));
    let address =
        address.with_context(|| format!("the {role} did not start; see its error above"))?;
    Ok(address.to_owned())
}

/// The pipe closes however the parent ends, `kill -9` included.
pub(crate) async fn parent_gone() {
    let (closed, has_closed) = oneshot::channel();
    // Not tokio's stdin, whose read would keep the runtime from shutting down.
    thread::spawn(move || closed.send(io::copy(&mut io::stdin(), &mut io::sink())));
    let _ = has_closed.await;
}
