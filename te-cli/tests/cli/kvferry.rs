//! Runs the built command.

use std::process::{Command, Output};

use serde_json::Value;
use te_testkit::{Process, Redis, gpu};

/// `line` is written as for a shell, without quoting: variables first, then the arguments.
pub(crate) fn command(line: &str) -> Command {
    command_under("", line)
}

/// Like [`command`], as the last argument of a `wrapper` such as `prlimit`.
pub(crate) fn command_under(wrapper: &str, line: &str) -> Command {
    let mut programs = wrapper
        .split_whitespace()
        .chain([env!("CARGO_BIN_EXE_kvferry")]);
    let mut command = Command::new(programs.next().unwrap());
    command.args(programs);
    gpu::provide(&mut command).env_remove("KVFERRY_LOG");
    let mut words = line.split_whitespace().peekable();
    while let Some((name, value)) = words.peek().and_then(|word| word.split_once('=')) {
        command.env(name, value);
        words.next();
    }
    command.args(words);
    command
}

/// A command that serves, and the address that it says it listens on.
pub(crate) fn serve(line: &str) -> (Process, String) {
    serve_under("", line)
}

pub(crate) fn serve_under(wrapper: &str, line: &str) -> (Process, String) {
    let mut process = Process::spawn(command_under(wrapper, line));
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

/// The names and shares of a bench report's `buffers` or `nics`.
pub(crate) fn shares(parts: &Value) -> Vec<(&str, f64)> {
    let parts = parts.as_array().unwrap().iter();
    parts
        .map(|part| {
            (
                part["name"].as_str().unwrap(),
                part["share"].as_f64().unwrap(),
            )
        })
        .collect()
}

/// Mooncake's published pair of GPU commands, shortened. Returns the initiator's report and log.
pub(crate) fn across_every_gpu(target_variables: &str, variables: &str) -> (Value, String) {
    let redis = Redis::start();
    let flags = format!(
        "--metadata_server={} --use_vram=true --block_size=65536 --batch_size=2 --threads=16 \
         --auto_discovery --gpu_id=-1 --buffer_size=1",
        redis.url()
    );
    let _target = serve(&format!(
        "{target_variables} bench --mode=target --local_server_name=127.0.0.2 {flags}"
    ));
    report(&format!(
        "{variables} bench --local_server_name=127.0.0.3 --segment_id=127.0.0.2 \
         --operation=write --duration=300ms --verify {flags}"
    ))
}
