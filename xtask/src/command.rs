//! Runs other programs, with errors that name them.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) trait CommandExt {
    /// Runs to a successful end, with the output going to ours.
    fn run(&mut self) -> Result<()>;

    /// Runs to a successful end and returns stdout. Unless stderr was set, only an error shows it.
    fn read(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit())
            .stderr(Stdio::inherit())
            .read()
            .map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .output()
            .with_context(|| format!("cannot run `{}`", spell(self)))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let failure = format!("`{}` failed ({})\n{complaint}", spell(self), output.status);
        ensure!(output.status.success(), "{}", failure.trim_end());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// A command for a system tool, which Debian keeps off the path of all users but root.
pub(crate) fn system_tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", path_with_system_tools());
    command
}

pub(crate) fn path_with_system_tools() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// `name=value`, as `env` takes a variable or an option.
pub(crate) fn assignment(name: &str, value: &Path) -> OsString {
    [name.as_ref(), value.as_os_str()].join("=".as_ref())
}

fn spell(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}
