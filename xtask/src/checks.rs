//! `cargo xtask test`: its steps, and what runs beside what.
//!
//! Tests have timeouts, so on a small machine they must not compete for the cores. They start once
//! all that they need is built, and the compilers that run beside them get only idle time.

use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use anyhow::Result;
use clap::ValueEnum;

use crate::cargo::{self, cargo};
use crate::command::CommandExt;
use crate::jobs::{Job, Runner};
use crate::lab::{self, Lab, isolation};
use crate::packages::{self, Installer};
use crate::suites::{self, Suites};
use crate::{mooncake, ptx, python, standalone};

/// The checks that compile nothing.
const QUICK: [Step; 4] = [Step::Fmt, Step::Ruff, Step::Mypy, Step::Ptx];
const COMPILING: [Step; 4] = [Step::Clippy, Step::Lean, Step::Doc, Step::Standalone];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The steps to run [default: all]
    #[arg(ignore_case = true)]
    steps: Vec<Step>,
    #[command(flatten)]
    lab: lab::Options,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Step {
    /// Formatting
    Fmt,
    /// Python's lints and formatting
    Ruff,
    /// The types of the Python package
    Mypy,
    /// NVIDIA's assembler accepts the copy kernel
    Ptx,
    /// Lints, with warnings as errors
    Clippy,
    /// The command builds without RDMA and etcd
    Lean,
    /// The API documentation builds without warnings
    Doc,
    /// The tests that need no RDMA device
    Host,
    /// A short chaos run
    Chaos,
    /// The Python package, as pip installs it, alone and beside Mooncake
    Python,
    /// The Rust and Python examples of the last release's docs work
    Examples,
    /// The tests that need RDMA devices
    Lab,
    /// Nodes and benches work with the real Mooncake, over TCP and RDMA
    Mooncake,
    /// Projects that depend on one crate of HEAD build with no system package
    Standalone,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    let steps = if args.steps.is_empty() {
        Step::value_variants()
    } else {
        &args.steps
    };
    let (lab, start) = (Lab::new(args.lab), Instant::now());
    let packages: Vec<_> = steps.iter().flat_map(|step| step.packages(&lab)).collect();
    if let [step] = steps
        && let Some(check) = step.check()
    {
        installer.provide(&packages)?;
        return check();
    }

    let runner = Runner::new(cargo::target_dir()?.join("logs"))?;
    let quick = checks(steps, QUICK, &[])?;
    let compiling = checks(steps, COMPILING, &["chrt", "--idle", "0"])?;
    let install_and_check = || -> Result<()> {
        installer.provide(&packages)?;
        suites::download(steps, &lab)?;
        runner.run(quick, 1);
        Ok(())
    };

    let mut suites = Suites::default();
    if steps.iter().all(|step| step.check().is_some()) {
        install_and_check()?;
    } else {
        installer.provide(&[packages::BUILD, packages::GIT].concat())?;
        let is_built = thread::scope(|scope| {
            let build = scope.spawn(|| runner.run(vec![suites::build()], 1));
            install_and_check().map(|()| build.join().expect("no job panics"))
        })?;
        if !is_built || !runner.run(suites::after_the_build(steps)?, 2) {
            return runner.verdict();
        }
        suites = Suites::new(steps, &lab)?;
    }

    thread::scope(|scope| {
        scope.spawn(|| runner.run(compiling, 1));
        runner.run(suites.light, 2);
        runner.run(suites.heavy, 1);
    });
    eprintln!("==> all ended in {} s", start.elapsed().as_secs());
    runner.verdict()
}

/// A job for each check of `group` that is among `steps`: this program again, behind `prefix`.
fn checks(steps: &[Step], group: [Step; 4], prefix: &[&str]) -> Result<Vec<Job>> {
    let xtask = env::current_exe()?;
    let chosen = group.into_iter().filter(|step| steps.contains(step));
    let jobs = chosen.map(|step| {
        let name = step.to_possible_value().expect("no step is hidden");
        let mut command = Command::new("env");
        command.args(prefix).arg(&xtask);
        command.args(["test", name.get_name()]);
        Job::new(name.get_name(), command)
    });
    Ok(jobs.collect())
}

impl Step {
    /// The packages that it needs, beyond those of the build that the tests share.
    fn packages(self, lab: &Lab) -> Vec<&'static str> {
        match self {
            Self::Fmt | Self::Lean => Vec::new(),
            Self::Clippy | Self::Doc => [packages::BUILD, packages::GIT].concat(),
            Self::Host => [packages::SERVERS, packages::BROWSER, isolation::NAMESPACE].concat(),
            Self::Chaos => packages::REDIS.to_vec(),
            Self::Examples => [packages::PYTHON, packages::REDIS, isolation::NAMESPACE].concat(),
            Self::Lab => [packages::SERVERS, &lab.packages()].concat(),
            Self::Mooncake => mooncake::packages(),
            Self::Ruff | Self::Mypy | Self::Ptx => packages::PYTHON.to_vec(),
            Self::Python => [
                packages::PYTHON,
                packages::SERVERS,
                packages::MOONCAKE,
                packages::TORCH,
                isolation::NAMESPACE,
                &lab.packages(),
            ]
            .concat(),
            Self::Standalone => packages::GIT.to_vec(),
        }
    }

    /// What a step does that runs nothing of the product. The other steps are [`Suites`].
    fn check(self) -> Option<fn() -> Result<()>> {
        Some(match self {
            Self::Fmt => || cargo("fmt --all --check").run(),
            Self::Ruff => python::lint,
            Self::Mypy => python::check_types,
            Self::Ptx => ptx::check,
            Self::Clippy => {
                || cargo("clippy --workspace --all-targets --all-features -- -D warnings").run()
            }
            Self::Lean => {
                || cargo("clippy --package te-cli --no-default-features -- -D warnings").run()
            }
            Self::Doc => || {
                let mut doc = cargo("doc --workspace --all-features --no-deps");
                doc.env("RUSTDOCFLAGS", "-D warnings").run()
            },
            Self::Standalone => standalone::check,
            Self::Host
            | Self::Chaos
            | Self::Python
            | Self::Examples
            | Self::Lab
            | Self::Mooncake => return None,
        })
    }
}
