//! The copy kernel, as NVIDIA's own assembler sees it.

use std::process::Command;

use anyhow::Result;

use crate::command::CommandExt;
use crate::python::Venv;
use crate::{cargo, downloads};

const ASSEMBLER: &str = "nvidia-cuda-nvcc==13.0.88";
/// Turing, Ampere, Hopper and Blackwell.
const ARCHITECTURES: [&str; 4] = ["sm_75", "sm_80", "sm_90", "sm_100"];

pub(crate) fn check() -> Result<()> {
    let folder = downloads::installed("ptxas", &[ASSEMBLER], |folder| {
        let mut pip = Venv::with_tools()?.command("pip install --quiet --no-deps --target")?;
        pip.arg(folder).arg(ASSEMBLER).run()
    })?;
    ARCHITECTURES.into_iter().try_for_each(|architecture| {
        Command::new(folder.join("nvidia/cu13/bin/ptxas"))
            .args([
                "--warning-as-error",
                "--gpu-name",
                architecture,
                "--output-file",
            ])
            .arg(folder.join("copy_pieces.cubin"))
            .arg(cargo::root().join("memory-cuda/src/copy_pieces.ptx"))
            .run()
    })
}
