//! `cargo xtask dist`: wheels that run on other people's machines.

mod check;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::cargo::{self, cargo};
use crate::command::CommandExt;
use crate::downloads;
use crate::lab::{self, Lab};
use crate::packages::{self, Installer};
use crate::python::Venv;

/// Red Hat 8, Debian 10 and Ubuntu 20.04 have this glibc or a later one.
const PLATFORM: &str = "manylinux_2_28";
/// It links against an older glibc than the host's.
const ZIG: &str = "ziglang==0.15.2";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Leave out RDMA and etcd, and with them the need for system packages
    #[arg(long)]
    no_default_features: bool,
    /// The folder for the wheels [default: wheels, in the target folder]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Then run them in a bare Debian root, and over RDMA; needs root and micromamba
    #[arg(long, conflicts_with = "no_default_features")]
    check: bool,
    #[command(flatten)]
    lab: lab::Options,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    let lab = Lab::new(args.lab);
    let mut needed = packages::PYTHON.to_vec();
    if !args.no_default_features {
        needed.extend(packages::BUILD);
    }
    if args.check {
        check::ensure_possible()?;
        needed.extend(check::packages(&lab));
    }
    installer.provide(&needed)?;

    // The output folder may hold other wheels.
    let (venv, built) = (Venv::with_tools()?, tempfile::tempdir()?);
    build_kvferry(&venv, args.no_default_features, built.path())?;
    venv.command("pip wheel --no-deps --no-build-isolation --no-cache-dir ./mooncake-compat")?
        .arg("--wheel-dir")
        .arg(built.path())
        .run()?;

    let out = match args.out {
        Some(out) => out,
        None => cargo::target_dir()?.join("wheels"),
    };
    let wheels = copy_files(built.path(), &out)?;
    eprintln!("The wheels are in {}", out.display());
    if args.check {
        check::run(&wheels, &venv, &lab)?;
    }
    Ok(())
}

/// The audit fails if the module needs a library or a symbol that [`PLATFORM`] does not promise.
fn build_kvferry(venv: &Venv, is_lean: bool, out: &Path) -> Result<()> {
    let zig = downloads::installed("zig", &[ZIG], |folder| {
        let mut pip = venv.command("pip install --quiet --no-compile --target")?;
        pip.arg(folder).arg(ZIG).run()
    })?;
    let mut maturin = venv.command("maturin build --release --locked --zig --auditwheel=check")?;
    maturin
        .args(["--compatibility", PLATFORM, "--out"])
        .arg(out);
    match is_lean {
        true => maturin.arg("--no-default-features"),
        false => maturin.arg("--config").arg(bindings_alone()?),
    };
    // Python ends daemon threads with `pthread_exit`, which unwinds with libgcc_s. zig would link an
    // unwinder of its own, and a frame of ours that met both would crash the process.
    let mut find_unwinder = Command::new("cc");
    let unwinder = find_unwinder.arg("-print-file-name=libgcc_s.so.1").read()?;
    maturin.args(["--", &format!("-Clink-arg={}", unwinder.trim())]);
    for (name, _) in cargo("build").get_envs() {
        maturin.env_remove(name);
    }
    maturin.env("MATURIN_NO_MISSING_BUILD_BACKEND_WARNING", "1");
    maturin.env("PYTHONPATH", zig).run()
}

/// A setting for cargo that replaces the build script of `ibverbs-sys` with the bindings of an
/// ordinary build. That script compiles rdma-core against the host's libraries and asks for
/// libibverbs to be linked, and zig sees neither.
fn bindings_alone() -> Result<String> {
    #[derive(Deserialize)]
    struct BuildScript {
        package_id: String,
        out_dir: String,
    }
    let messages = cargo("check --locked --package ibverbs-sys")
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .read()?;
    let script = (messages.lines())
        .filter_map(|line| serde_json::from_str::<BuildScript>(line).ok())
        .find(|script| script.package_id.contains("#ibverbs-sys@"))
        .context("cargo does not say where the bindings of ibverbs-sys are")?;
    let host = Command::new("rustc").arg("--print=host-tuple").read()?;
    let (host, folder) = (host.trim(), serde_json::to_string(&script.out_dir)?);
    Ok(format!("target.{host}.ibverbs.rustc-env.OUT_DIR={folder}"))
}

/// Returns the copies.
fn copy_files(from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(to).with_context(|| format!("cannot make {}", to.display()))?;
    let mut copies = Vec::new();
    for file in fs::read_dir(from)? {
        let file = file?;
        let copy = std::path::absolute(to.join(file.file_name()))?;
        fs::copy(file.path(), &copy).with_context(|| format!("cannot write {}", copy.display()))?;
        copies.push(copy);
    }
    Ok(copies)
}
