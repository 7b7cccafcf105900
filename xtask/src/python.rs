//! The Python package: its checks and its tests.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::cargo::{self, cargo};
use crate::command::CommandExt;
use crate::lab::isolation::on_loopback;
use crate::{downloads, mooncake};

const TOOLS: &str = "te-python/tests/requirements.txt";
/// pytest does not find this file by itself, as its name does not begin with `test_`.
const LAB_TESTS: &str = "te-python/tests/lab.py";
/// The tests that need Mooncake's wheel in the same environment.
const BESIDE_TESTS: &str = "te-python/tests/beside";
const DISTRIBUTIONS: [&str; 2] = [".", "./mooncake-compat"];

pub(crate) fn lint() -> Result<()> {
    let venv = Venv::with_tools()?;
    venv.command("ruff check --no-cache")?.run()?;
    venv.command("ruff format --check --no-cache")?.run()
}

pub(crate) fn check_types() -> Result<()> {
    Venv::with_tools()?.command("mypy")?.run()
}

/// Has pip build both distributions as it does for a user, but on the dependencies that the Rust
/// tests have compiled: those are of the debug profile, and their tokio has one feature more.
pub(crate) fn build_wheels() -> Result<Command> {
    let wheels = wheels_folder()?;
    if wheels.exists() {
        fs::remove_dir_all(&wheels)?;
    }
    let mut pip = Venv::with_tools()?.build("wheel", "--profile dev --features tokio/test-util")?;
    pip.arg("--wheel-dir").arg(wheels);
    Ok(pip)
}

fn wheels_folder() -> Result<PathBuf> {
    Ok(cargo::target_dir()?.join("test-wheels"))
}

pub(crate) fn stub_tests(venv: &Venv) -> Result<Command> {
    venv.command("stubtest kvferry._native --allowlist te-python/tests/stubtest-allowlist.txt")
}

pub(crate) fn tests(venv: &Venv) -> Result<Command> {
    // These tests mostly wait, so more of them run at once than a small machine has cores.
    venv.command("pytest -p no:cacheprovider --numprocesses=4")
}

pub(crate) fn beside_tests(venv: &Venv) -> Command {
    let mut command = on_loopback(venv.0.join("bin/python"));
    command
        .args(["-m", "pytest", "-p", "no:cacheprovider", BESIDE_TESTS])
        .current_dir(cargo::root());
    command
}

pub(crate) fn lab_tests(venv: &Venv) -> Vec<OsString> {
    let tests = cargo::root().join(LAB_TESTS);
    vec![venv.0.join("bin/pytest").into(), tests.into()]
}

/// A virtual environment under the target folder.
pub(crate) struct Venv(PathBuf);

impl Venv {
    pub(crate) fn with_tools() -> Result<Self> {
        let tools = fs::read_to_string(cargo::root().join(TOOLS))?;
        let install = |folder: &Path| {
            let mut python = Command::new("python3");
            python.args(["-m", "venv"]).arg(folder).run()?;
            let mut pip = Self(folder.to_owned()).command("pip install --quiet --requirement")?;
            pip.arg(TOOLS).run()
        };
        downloads::installed("python", &[&tools], install).map(Self)
    }

    /// One of Debian's own Python, for its torch: PyPI's brings gigabytes of CUDA.
    pub(crate) fn with_mooncake() -> Result<Self> {
        let list = cargo::root().join(BESIDE_TESTS).join("requirements.txt");
        let install = |folder: &Path| {
            let mut python = Command::new("/usr/bin/python3");
            python.args(["-m", "venv", "--system-site-packages"]);
            python.arg(folder).run()?;
            let mut pip = Self(folder.to_owned()).command("pip install --quiet --no-compile")?;
            pip.args([mooncake::WHEEL, "--requirement"])
                .arg(&list)
                .run()
        };
        let contents = [mooncake::WHEEL, &fs::read_to_string(&list)?];
        downloads::installed("beside", &contents, install).map(Self)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    /// Installs what [`build_wheels`] has made.
    pub(crate) fn install_wheels(&self) -> Result<()> {
        let mut pip = self.command("pip install --quiet --no-deps --force-reinstall --no-index")?;
        let wheels = fs::read_dir(wheels_folder()?)?.flatten();
        pip.args(wheels.map(|wheel| wheel.path())).run()
    }

    /// A pip command that builds both distributions, with `build_args` for maturin.
    pub(crate) fn build(&self, subcommand: &str, build_args: &str) -> Result<Command> {
        let mut pip = self.command(&format!("pip {subcommand} --no-deps --no-build-isolation"))?;
        // pip takes `mooncake-compat` for a name and a version, and would keep its first wheel.
        pip.arg("--no-cache-dir")
            .args(DISTRIBUTIONS)
            .env("MATURIN_PEP517_ARGS", build_args);
        // maturin's cargo must not see xtask's own variables either.
        for (name, _) in cargo("build").get_envs() {
            pip.env_remove(name);
        }
        Ok(pip)
    }

    /// A tool with its space-separated arguments, at the root of the checkout.
    pub(crate) fn command(&self, words: &str) -> Result<Command> {
        let (tool, args) = words.split_once(' ').unwrap_or((words, ""));
        let (bin, path) = (self.0.join("bin"), env::var_os("PATH").unwrap_or_default());
        let mut command = Command::new(bin.join(tool));
        let path = env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?;
        command
            .args(args.split_whitespace())
            .current_dir(cargo::root())
            .env("PATH", path)
            .env("MYPY_CACHE_DIR", self.0.join("mypy-cache"))
            .env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        Ok(command)
    }
}
