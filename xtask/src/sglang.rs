//! `cargo xtask sglang`: SGLang's own storage backend on kvferry's Python distributions.

use std::env;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{CommandExt, path_with_system_tools};
use crate::lab::isolation::{self, on_loopback};
use crate::packages::{self, Installer};
use crate::python::Venv;
use crate::{cargo, downloads};

/// PyPI's torch would bring several gigabytes of CUDA with it.
const FROM_CONDA_FORGE: [&str; 4] = [
    "python=3.12",
    "pip",
    "pytorch-cpu=2.13",
    "torchvision=0.28=cpu*",
];
/// Unpacked without its dependencies, most of which are for GPUs.
const SGLANG: &str = "sglang==1.0.1";
const REQUIREMENTS: &str = "sglang-check/requirements.txt";

pub(crate) fn run(installer: &Installer) -> Result<()> {
    installer.provide(&[packages::BUILD, packages::PYTHON, isolation::NAMESPACE].concat())?;
    let requirements = fs::read_to_string(cargo::root().join(REQUIREMENTS))?;
    let contents = [&FROM_CONDA_FORGE[..], &[SGLANG, &requirements]].concat();
    let folder = downloads::installed("sglang", &contents, install)?;

    let built = tempfile::tempdir_in(&folder)?;
    let mut build = Venv::with_tools()?.build("wheel", "--profile dev")?;
    build.arg("--wheel-dir").arg(built.path()).run()?;
    let wheels = fs::read_dir(&built)?.flatten();
    pip_install(&folder)
        .args(["--force-reinstall", "--no-index"])
        .args(wheels.map(|wheel| wheel.path()))
        .run()?;

    let (bin, path) = (folder.join("env/bin"), path_with_system_tools());
    on_loopback(bin.join("python"))
        .arg("-B")
        .arg(cargo::root().join("sglang-check/check.py"))
        // The caller's proxies and settings for Mooncake or SGLang must not change what is tested.
        .env_clear()
        .env(
            "PATH",
            env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?,
        )
        .env("HOME", &folder)
        .run()
}

fn install(folder: &Path) -> Result<()> {
    Command::new("micromamba").arg("--version").read().context(
        "this check takes a CPU-only torch from conda-forge; \
         install micromamba and put it on the PATH",
    )?;
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet"])
        .args(["--override-channels", "--channel=conda-forge"])
        .arg("--root-prefix")
        .arg(folder.join("downloads"))
        .arg("--prefix")
        .arg(folder.join("env"))
        .args(FROM_CONDA_FORGE)
        .run()?;
    pip_install(folder)
        .arg("--requirement")
        .arg(cargo::root().join(REQUIREMENTS))
        .run()?;
    pip_install(folder)
        .args(["--no-deps", "--no-compile", SGLANG])
        .run()
}

fn pip_install(folder: &Path) -> Command {
    let mut pip = Command::new(folder.join("env/bin/python"));
    pip.args(["-m", "pip", "install", "--quiet", "--only-binary=:all:"]);
    pip.args(["--no-warn-conflicts", "--root-user-action=ignore"]);
    pip
}
