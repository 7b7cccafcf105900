//! `cargo xtask test mooncake`: the tests against the real Mooncake.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::cargo::Program;
use crate::command::assignment;
use crate::lab::Lab;
use crate::lab::isolation::{self, on_loopback};
use crate::{downloads, packages};

pub(crate) const WHEEL: &str = "mooncake-transfer-engine-non-cuda==0.3.13.post1";

/// The start of the names of the tests that need the guest.
const RDMA_TESTS: &str = "rdma::";

pub(crate) fn packages() -> Vec<&'static str> {
    let places = [isolation::NAMESPACE, &Lab::guest_packages()].concat();
    [packages::SERVERS, packages::MOONCAKE, &places].concat()
}

/// The tests of `program` over TCP, and the arguments of `env` that run the others in the guest.
pub(crate) fn tests(program: &Program) -> Result<(Command, Vec<OsString>)> {
    let mut words = vec![
        assignment("KVFERRY_MOONCAKE_VENV", &install()?),
        program.executable.clone().into(),
        "--ignored".into(),
    ];
    let mut tcp = on_loopback("env");
    tcp.args(&words).args(["--skip", RDMA_TESTS]);
    words.extend(["--test-threads=1", RDMA_TESTS].map(OsString::from));
    Ok((tcp, words))
}

/// Mooncake gets an environment to itself, where no import hook serves its names.
pub(crate) fn install() -> Result<PathBuf> {
    downloads::wheels("mooncake", &[WHEEL])
}
