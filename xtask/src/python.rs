//! The Python package: its checks and its tests.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, cargo};
use crate::command::CommandExt;
use crate::lab::Lab;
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

/// Tests what pip installs. The build is a debug one, so that it shares the other steps' work.
pub(crate) fn test(lab: &Lab) -> Result<()> {
    let venv = Venv::with_tools()?;
    let wheels = tempfile::tempdir_in(cargo::target_dir()?)?;
    let mut pip = venv.build("wheel", "--profile dev")?;
    pip.arg("--wheel-dir").arg(wheels.path()).run()?;

    venv.install(wheels.path())?;
    venv.command("stubtest kvferry.engine")?.run()?;
    // These tests mostly wait, so more of them run at once than a small machine has cores.
    venv.command("pytest -p no:cacheprovider --numprocesses=4")?
        .run()?;

    let beside = Venv::with_mooncake()?;
    beside.install(wheels.path())?;
    on_loopback(beside.0.join("bin/python"))
        .args(["-m", "pytest", "-p", "no:cacheprovider", BESIDE_TESTS])
        .current_dir(cargo::root())
        .run()?;

    let tests = cargo::root().join(LAB_TESTS);
    let status = lab.run(&[venv.0.join("bin/pytest"), tests].map(OsString::from))?;
    ensure!(status == 0, "the lab's tests ended with status {status}");
    Ok(())
}

/// A virtual environment under the target folder.
pub(crate) struct Venv(PathBuf);

impl Venv {
    pub(crate) fn with_tools() -> Result<Self> {
        let tools = std::fs::read_to_string(cargo::root().join(TOOLS))?;
        let install = |folder: &Path| {
            let mut python = Command::new("python3");
            python.args(["-m", "venv"]).arg(folder).run()?;
            let mut pip = Self(folder.to_owned()).command("pip install --quiet --requirement")?;
            pip.arg(TOOLS).run()
        };
        downloads::installed("python", &[&tools], install).map(Self)
    }

    /// One of Debian's own Python, for its torch: PyPI's brings gigabytes of CUDA.
    fn with_mooncake() -> Result<Self> {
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
        let contents = [mooncake::WHEEL, &std::fs::read_to_string(&list)?];
        downloads::installed("beside", &contents, install).map(Self)
    }

    fn install(&self, wheels: &Path) -> Result<()> {
        let mut pip = self.command("pip install --quiet --no-deps --force-reinstall --no-index")?;
        let wheels = std::fs::read_dir(wheels)?.flatten();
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
