//! The steps of `cargo xtask test` that run the product, as jobs on one build of the workspace.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Program, cargo};
use crate::checks::Step;
use crate::command::{CommandExt, assignment};
use crate::jobs::Job;
use crate::lab::Lab;
use crate::lab::isolation::on_loopback;
use crate::python::{self, Venv};
use crate::{chaos, mooncake};

/// Another choice of packages or features would compile the dependencies again.
const TEST: &str = "test --workspace --all-features";

/// The test targets that take longest. They start first, so that none is left to run by itself.
const LONGEST: [&str; 3] = ["cli", "metadata", "store"];

/// Fetches what `steps` need besides Debian's packages.
pub(crate) fn download(steps: &[Step], lab: &Lab) -> Result<()> {
    if needs_wheels(steps) {
        Venv::with_tools()?;
    }
    if steps.contains(&Step::Python) {
        Venv::with_mooncake()?;
    }
    if steps.contains(&Step::Mooncake) {
        mooncake::install()?;
        lab.in_guest().download()?;
    }
    if steps.contains(&Step::Python) || steps.contains(&Step::Lab) {
        lab.download()?;
    }
    Ok(())
}

pub(crate) fn build() -> Job {
    Job::new("build", cargo(&format!("{TEST} --no-run")))
}

/// The other jobs that compile, which must have ended before a test with a timeout starts.
pub(crate) fn after_the_build(steps: &[Step]) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    if steps.contains(&Step::Host) {
        let doctests = cargo(&format!("{TEST} --doc --no-fail-fast"));
        jobs.push(Job::new("host.doctests", doctests));
    }
    if needs_wheels(steps) {
        jobs.push(Job::new("wheels", python::build_wheels()?));
    }
    Ok(jobs)
}

fn needs_wheels(steps: &[Step]) -> bool {
    steps.contains(&Step::Python) || steps.contains(&Step::Examples)
}

#[derive(Default)]
pub(crate) struct Suites {
    /// Jobs that spend much of their time waiting.
    pub(crate) light: Vec<Job>,
    /// Jobs that keep two cores busy by themselves.
    pub(crate) heavy: Vec<Job>,
}

impl Suites {
    /// Installs the wheels where `steps` need them, and lists the jobs of `steps`.
    pub(crate) fn new(steps: &[Step], lab: &Lab) -> Result<Self> {
        let programs = cargo::build(&format!("{TEST} --no-run --quiet"))?;
        let (mut light, mut heavy) = (Vec::new(), Vec::new());
        let (mut in_lab, mut in_guest) = (Vec::new(), Vec::new());
        if needs_wheels(steps) {
            Venv::with_tools()?.install_wheels()?;
        }

        if steps.contains(&Step::Python) {
            let (venv, beside) = (Venv::with_tools()?, Venv::with_mooncake()?);
            beside.install_wheels()?;
            light.push(Job::new("python.beside", python::beside_tests(&beside)));
            heavy.push(Job::new("python.stubs", python::stub_tests(&venv)?));
            heavy.push(Job::new("python", python::tests(&venv)?));
            in_lab.push(python::lab_tests(&venv));
        }
        if steps.contains(&Step::Host) {
            light.extend(host_tests(&programs));
        }
        if steps.contains(&Step::Examples) {
            light.push(Job::new("examples", examples(&programs)?));
        }
        if steps.contains(&Step::Chaos) {
            heavy.push(Job::new("chaos", chaos::short_run(&programs)?));
        }
        if steps.contains(&Step::Mooncake) {
            let (tcp, rdma) = mooncake::tests(test_target(&programs, "mooncake")?)?;
            light.push(Job::new("mooncake", tcp));
            in_guest.push(rdma);
        }
        if steps.contains(&Step::Lab) {
            in_lab.extend(lab_tests(&programs)?);
        }

        if lab.is_guest() {
            in_lab.splice(..0, in_guest.drain(..));
        }
        if !in_lab.is_empty() {
            heavy.push(Job::new("lab", lab.each(in_lab)?));
        }
        if !in_guest.is_empty() {
            heavy.push(Job::new("lab.guest", lab.in_guest().each(in_guest)?));
        }
        Ok(Self { light, heavy })
    }
}

/// The programs that `cargo test` would run, one after another, each in its package's folder.
fn host_tests(programs: &[Program]) -> Vec<Job> {
    let mut tests = Vec::from_iter(programs.iter().filter(|it| it.is_harness()));
    tests.sort_by_key(|it| (!LONGEST.iter().any(|name| it.is("test", name)), it.label()));
    let jobs = tests.into_iter().map(|program| {
        let mut command = Command::new(&program.executable);
        command.current_dir(program.folder());
        Job::new(format!("host.{}", program.label()), command)
    });
    jobs.collect()
}

fn examples(programs: &[Program]) -> Result<Command> {
    let mut command = on_loopback(&test_target(programs, "examples")?.executable);
    command.arg("--ignored");
    command.env("KVFERRY_VENV", Venv::with_tools()?.folder());
    Ok(command)
}

fn lab_tests(programs: &[Program]) -> Result<Vec<Vec<OsString>>> {
    let mut tests = Vec::from_iter(programs.iter().filter(|it| it.is("test", "lab")));
    tests.sort_by_key(|it| it.label());
    ensure!(!tests.is_empty(), "no crate has a test target named `lab`");
    let commands = tests.into_iter().map(|program| {
        let names = Command::new(&program.executable)
            .args(["--list", "--ignored"])
            .read()?;
        ensure!(
            names.lines().any(|line| line.ends_with(": test")),
            "the `lab` target of {} has no test marked #[ignore], so none would run",
            program.folder().display()
        );
        Ok(vec![
            assignment("--chdir", program.folder()),
            program.executable.clone().into(),
            "--ignored".into(),
            "--test-threads=1".into(),
        ])
    });
    commands.collect()
}

fn test_target<'a>(programs: &'a [Program], name: &str) -> Result<&'a Program> {
    let program = programs.iter().find(|program| program.is("test", name));
    program.with_context(|| format!("cargo built no test target named `{name}`"))
}
