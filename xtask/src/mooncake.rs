//! `cargo xtask test mooncake`: the tests against the real Mooncake.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::CommandExt;
use crate::lab::Lab;
use crate::lab::isolation::{self, on_loopback};
use crate::{cargo, downloads, packages};

pub(crate) const WHEEL: &str = "mooncake-transfer-engine-non-cuda==0.3.13.post1";

/// The start of the names of the tests that need the guest.
const RDMA_TESTS: &str = "rdma::";

pub(crate) fn packages() -> Vec<&'static str> {
    let places = [isolation::NAMESPACE, &Lab::guest_packages()].concat();
    [
        packages::BUILD,
        packages::SERVERS,
        packages::MOONCAKE,
        &places,
    ]
    .concat()
}

/// `test` is the cargo command of the other steps, whose build this one shares.
pub(crate) fn check(test: &str, lab: &Lab) -> Result<()> {
    let mut variable = OsString::from("KVFERRY_MOONCAKE_VENV=");
    variable.push(install()?);
    let tests = cargo::build(&format!("{test} --test mooncake --no-run"))?
        .into_iter()
        .find(|program| program.is("test", "mooncake"))
        .context("cargo built no test target named `mooncake`")?;
    let arguments = [variable, tests.executable.into(), "--ignored".into()];

    on_loopback("env")
        .args(&arguments)
        .args(["--skip", RDMA_TESTS])
        .run()?;

    let mut command = vec!["env".into()];
    command.extend(arguments);
    command.extend(["--test-threads=1", RDMA_TESTS].map(OsString::from));
    let status = lab.run_in_guest(&command)?;
    ensure!(status == 0, "the guest's tests ended with status {status}");
    Ok(())
}

/// Mooncake gets an environment to itself, where no import hook serves its names.
pub(crate) fn install() -> Result<PathBuf> {
    downloads::installed("mooncake", &[WHEEL], |venv| {
        Command::new("python3")
            .args(["-m", "venv"])
            .arg(venv)
            .run()?;
        Command::new(venv.join("bin/python"))
            .args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--only-binary=:all:",
                WHEEL,
            ])
            .run()
    })
}
