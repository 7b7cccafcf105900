//! Runs the built command.

use std::process::{Command, Output};

use serde_json::Value;
use te_testkit::Process;

pub(crate) fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    command
        .args(line.split_whitespace())
        .env_remove("KVFERRY_LOG");
    command
}

/// A command that serves, and the address that it says it listens on.
pub(crate) fn serve(line: &str) -> (Process, String) {
    let mut process = Process::spawn(command(line));
    let ready = process.wait_for_line("listening on ");
    (process, ready.replace("listening on ", ""))
}

/// The JSON report of a command that must succeed, and its standard error.
pub(crate) fn report(line: &str) -> (Value, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = command(line).arg("--json").output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "kvferry {line}: {status}\n{stderr}");
    (serde_json::from_slice(&stdout).unwrap(), stderr)
}
