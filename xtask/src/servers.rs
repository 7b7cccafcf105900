//! `cargo xtask servers`: real inference servers, on the CPU, on kvferry's Python distributions.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{CommandExt, path_with_system_tools};
use crate::lab::isolation::{self, on_loopback};
use crate::packages::{self, Installer};
use crate::python::Venv;
use crate::{cargo, downloads};

/// PyPI's torch would bring several gigabytes of CUDA with it.
const FROM_CONDA_FORGE: [&str; 6] = [
    "python=3.12",
    "pip",
    "pytorch=2.13.0=cpu*",
    "torchvision=0.28=cpu*",
    "gperftools",
    "libnuma",
];
const REQUIREMENTS: &str = "testing/servers/requirements.txt";
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MODEL_FILES: [&str; 4] = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The set-ups to run, which docs/testing.md lists [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Test the two wheels in this folder instead of a debug build
    #[arg(long, value_name = "FOLDER")]
    wheels: Option<PathBuf>,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    installer.provide(&[packages::MOONCAKE, isolation::NAMESPACE].concat())?;
    let built = tempfile::tempdir()?;
    if args.wheels.is_none() {
        installer.provide(&[packages::BUILD, packages::PYTHON].concat())?;
        let mut build = Venv::with_tools()?.build("wheel", "--profile dev")?;
        build.arg("--wheel-dir").arg(built.path()).run()?;
    }
    let wheels = wheels_in(args.wheels.as_deref().unwrap_or(built.path()))?;

    let requirements = fs::read_to_string(cargo::root().join(REQUIREMENTS))?;
    let contents = [&FROM_CONDA_FORGE[..], &[MODEL, &requirements]].concat();
    let folder = downloads::installed("servers", &contents, install)?;
    pip_install(&folder)
        .args(["--force-reinstall", "--no-index"])
        .args(wheels)
        .run()?;

    let (bin, path) = (folder.join("env/bin"), path_with_system_tools());
    on_loopback("unshare")
        // No process outlives the run, nor does the shared memory of a server that was killed.
        .args(["--pid", "--kill-child", "--mount-proc", "sh", "-c"])
        .args([r#"mount -t tmpfs tmpfs /dev/shm && exec "$@""#, "sh"])
        .arg(bin.join("python"))
        .arg(cargo::root().join("testing/servers/run.py"))
        .args(args.names)
        // The caller's proxies and settings for the servers must not change what is tested.
        .env_clear()
        .env(
            "PATH",
            env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?,
        )
        .env("HOME", &folder)
        .run()
}

fn wheels_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let wheels: Vec<_> = fs::read_dir(folder)
        .with_context(|| format!("cannot read {}", folder.display()))?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|it| it == "whl"))
        .collect();
    ensure!(
        wheels.len() == 2,
        "{} must hold one wheel of kvferry and one of its Mooncake names, but has {} in all",
        folder.display(),
        wheels.len()
    );
    Ok(wheels)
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
    Command::new(folder.join("env/bin/hf"))
        .args(["download", "--quiet", MODEL])
        .args(MODEL_FILES)
        .arg("--local-dir")
        .arg(folder.join("model"))
        .run()
}

fn pip_install(folder: &Path) -> Command {
    let mut pip = Command::new(folder.join("env/bin/python"));
    pip.args(["-m", "pip", "install", "--quiet", "--only-binary=:all:"]);
    pip.args(["--no-deps", "--no-compile", "--no-warn-script-location"]);
    pip.arg("--root-user-action=ignore");
    pip
}
