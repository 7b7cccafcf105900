//! `cargo xtask test`: every check and test, quickest first.

use std::ffi::OsString;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::cargo::{self, cargo};
use crate::command::CommandExt;
use crate::lab::{self, Lab, isolation};
use crate::packages::{self, Installer};
use crate::standalone;

/// The same selection for the host's tests and the lab's, so that one build serves both.
const TEST: &str = "test --workspace --all-features";

/// Runs each (manifest, program) pair of its arguments in the manifest's folder, as cargo would.
const RUN_LAB_TESTS: &str = r#"
    status=0
    while [ $# -gt 0 ]; do
        echo "Running the lab tests of ${1%/*}"
        (cd "${1%/*}" && "$2" --ignored --test-threads=1) || status=1
        shift 2
    done
    exit $status
"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The steps to run [default: all]
    #[arg(ignore_case = true)]
    steps: Vec<Step>,
    #[command(flatten)]
    lab: lab::Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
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
    let lab = Lab::new(args.lab);
    let packages: Vec<_> = steps.iter().flat_map(|step| step.packages(&lab)).collect();
    installer.provide(&packages)?;

    for step in steps {
        let name = step.to_possible_value().expect("no step is hidden");
        let (name, start) = (name.get_name(), Instant::now());
        eprintln!("==> {name}");
        step.run(&lab)
            .with_context(|| format!("`cargo xtask test {name}` failed"))?;
        eprintln!("==> {name} passed in {:.0?}", start.elapsed());
    }
    Ok(())
}

impl Step {
    fn packages(self, lab: &Lab) -> Vec<&'static str> {
        match self {
            Self::Fmt | Self::Lean => Vec::new(),
            Self::Clippy | Self::Doc => packages::BUILD.to_vec(),
            Self::Host => [
                packages::BUILD,
                packages::SERVERS,
                packages::BROWSER,
                isolation::NAMESPACE,
            ]
            .concat(),
            Self::Chaos => [packages::BUILD, packages::REDIS].concat(),
            Self::Lab => [packages::BUILD, packages::SERVERS, &lab.packages()].concat(),
            Self::Mooncake => crate::mooncake::packages(),
            Self::Ruff | Self::Mypy | Self::Ptx => packages::PYTHON.to_vec(),
            Self::Python => [
                packages::BUILD,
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

    fn run(self, lab: &Lab) -> Result<()> {
        match self {
            Self::Fmt => {
                cargo("fmt --all --check").run()?;
                cargo("fmt --manifest-path testing/fuzz/Cargo.toml --check").run()
            }
            Self::Clippy => {
                cargo("clippy --workspace --all-targets --all-features -- -D warnings").run()
            }
            Self::Lean => {
                cargo("clippy --package te-cli --no-default-features -- -D warnings").run()
            }
            Self::Doc => cargo("doc --workspace --all-features --no-deps")
                .env("RUSTDOCFLAGS", "-D warnings")
                .run(),
            Self::Host => cargo(TEST).arg("--no-fail-fast").run(),
            Self::Chaos => crate::chaos::check(TEST),
            Self::Lab => run_lab_tests(lab),
            Self::Mooncake => crate::mooncake::check(TEST, lab),
            Self::Ruff => crate::python::lint(),
            Self::Mypy => crate::python::check_types(),
            Self::Ptx => crate::ptx::check(),
            Self::Python => crate::python::test(lab),
            Self::Standalone => standalone::check(),
        }
    }
}

fn run_lab_tests(lab: &Lab) -> Result<()> {
    let mut programs = cargo::build(&format!("{TEST} --no-run"))?;
    programs.retain(|program| program.is("test", "lab"));
    programs.sort_by(|a, b| a.manifest_path.cmp(&b.manifest_path));
    ensure!(
        !programs.is_empty(),
        "no crate has a test target named `lab`"
    );

    let mut command = ["sh", "-c", RUN_LAB_TESTS, "lab"]
        .map(OsString::from)
        .to_vec();
    for program in programs {
        let tests = Command::new(&program.executable)
            .args(["--list", "--ignored"])
            .read()?;
        ensure!(
            tests.lines().any(|line| line.ends_with(": test")),
            "the `lab` target of {} has no test marked #[ignore], so none would run",
            program.manifest_path.display()
        );
        command.extend([program.manifest_path.into(), program.executable.into()]);
    }
    let status = lab.run(&command)?;
    ensure!(status == 0, "the lab's tests ended with status {status}");
    Ok(())
}
