//! The run as a command. `cargo xtask test chaos` is the run that passes.

use std::process::Command;

#[test]
fn a_process_that_ends_unasked_fails_the_run() {
    let logs = tempfile::tempdir().unwrap();
    let run = Command::new(env!("CARGO_BIN_EXE_store-chaos"))
        .args(["run", "/bin/true", "--length=1s", "--seed=7"])
        .env("TMPDIR", logs.path())
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&run.stderr);
    assert!(!run.status.success());
    for part in ["seed 7 failed", "master-0", "ended unasked"] {
        assert!(complaint.contains(part), "{complaint}");
    }
}
