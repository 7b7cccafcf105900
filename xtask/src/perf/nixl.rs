//! NIXL, from its own wheel, on UCX's TCP transport.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cpu::cores_during;
use super::engine::{BATCH, ROUND, TARGET_BYTES, THREADS};
use super::programs::confined;
use super::service::Service;
use crate::{cargo, downloads};

/// The package `nixl` only chooses between such wheels. Host memory needs no CUDA.
const WHEEL: &str = "nixl-cu12==1.5.2";

const SETTINGS: [(&str, &str); 5] = [
    // Neither shared memory nor cross-memory attach.
    ("UCX_TLS", "tcp"),
    ("UCX_NET_DEVICES", "lo"),
    // A network namespace does not hide RDMA devices, and the wheel's libnl crashes at exit.
    ("UCX_MODULES", "^cma,ib"),
    // UCX answers a read one segment at a time, and its default of 8 KiB makes large ones several
    // times slower. These hold the largest block.
    ("UCX_TCP_TX_SEG_SIZE", "2m"),
    ("UCX_TCP_RX_SEG_SIZE", "2m"),
];

#[derive(Serialize, Deserialize)]
pub(super) struct Nixl {
    venv: PathBuf,
}

impl Nixl {
    pub(super) fn install() -> Result<Self> {
        // It asks for torch too, which brings gigabytes of CUDA and is only for passing tensors.
        let venv = downloads::wheels("nixl", &["--no-deps", WHEEL, "numpy"])?;
        Ok(Self { venv })
    }

    pub(super) fn method() -> String {
        let settings = SETTINGS.map(|(name, value)| format!("{name}={value}"));
        format!(
            "NIXL is {WHEEL} with {}. One thread polls and reposts its {THREADS} prepared \
             requests, and only its target has a progress thread. Each process has half the cores. \
             Its bytes are checked, and loopback must have carried them all.",
            settings.join(" ")
        )
    }

    /// The GB/s and the busy cores of one round. Its target polls while idle, so each round has
    /// its own.
    pub(super) fn run(&self, operation: &str, block: u64) -> Result<(f64, f64)> {
        let mut python = confined(&self.venv.join("bin/python"))?;
        let numbers = [block, BATCH, THREADS, TARGET_BYTES, ROUND.as_secs()];
        python
            .envs(SETTINGS)
            .arg(cargo::root().join("xtask/src/perf/time_nixl.py"))
            .arg(operation)
            .args(numbers.map(|it| it.to_string()));
        let mut script = Service::spawn(python)?;
        script.wait_for(|log| log.find("timing\n"))?;
        let rate = |log: &str| {
            let (rate, _) = log.rsplit_once("moved ")?.1.split_once(" GB/s")?;
            rate.parse().ok()
        };
        cores_during(|| script.wait_for(rate))
    }
}
