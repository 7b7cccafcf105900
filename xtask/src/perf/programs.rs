//! The programs that are measured.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Rival;
use super::nixl::Nixl;
use crate::command::CommandExt;
use crate::lab::isolation;
use crate::packages::{self, Installer};
use crate::{cargo, mooncake};

// One command, so that the programs share one build of the libraries.
const BUILD: &str = "build --release --package te-cli --bin kvferry \
    --package store-client --example prefetch --example copies --example same_host \
    --example from_disk";
const WITH_RDMA: &str = "--package transport-rdma --example registration \
    --package transfer-engine --example null_device --features transfer-engine/simulated";
const WITH_PYTHON: &str = "--package te-python --lib";

#[derive(Serialize, Deserialize)]
pub(super) struct Programs {
    kvferry: PathBuf,
    pub(super) prefetch: PathBuf,
    pub(super) copies: PathBuf,
    pub(super) same_host: PathBuf,
    pub(super) from_disk: PathBuf,
    pub(super) rdma: Option<RdmaExamples>,
    pub(super) mooncake: Option<Mooncake>,
    pub(super) nixl: Option<Nixl>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RdmaExamples {
    pub(super) registration: PathBuf,
    pub(super) null_device: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Mooncake {
    venv: PathBuf,
    /// Where the same interpreter finds `kvferry`.
    our_package: PathBuf,
    uses_rdma: bool,
}

impl Programs {
    pub(super) fn build(installer: &Installer, rivals: &[Rival]) -> Result<Self> {
        let with_mooncake = rivals.contains(&Rival::Mooncake);
        let with_nixl = rivals.contains(&Rival::Nixl);
        let build = match with_mooncake {
            true => format!("{BUILD} {WITH_PYTHON}"),
            false => BUILD.into(),
        };
        if with_mooncake {
            installer.provide(&[packages::MOONCAKE, isolation::NAMESPACE].concat())?;
        }
        if with_nixl {
            installer.provide(&[packages::PYTHON, isolation::NAMESPACE].concat())?;
        }
        let built = installer
            .provide(packages::BUILD)
            .and_then(|()| cargo::build(&format!("{build} {WITH_RDMA}")))
            .or_else(|error| {
                eprintln!("warning: {error:#}");
                println!("Going on without RDMA and etcd.");
                cargo::build(&format!("{build} --no-default-features"))
            })?;
        let find = |kind, name| {
            let program = built.iter().find(|program| program.is(kind, name));
            program.map(|it| it.executable.clone())
        };
        let kvferry = find("bin", "kvferry").context("cargo built no `kvferry`")?;
        let example =
            |name| find("example", name).with_context(|| format!("cargo built no `{name}`"));
        let rdma = find("example", "registration").zip(find("example", "null_device"));
        Ok(Self {
            prefetch: example("prefetch")?,
            copies: example("copies")?,
            same_host: example("same_host")?,
            from_disk: example("from_disk")?,
            rdma: rdma.map(|(registration, null_device)| RdmaExamples {
                registration,
                null_device,
            }),
            mooncake: with_mooncake
                .then(|| Mooncake::install(&kvferry))
                .transpose()?,
            nixl: with_nixl.then(Nixl::install).transpose()?,
            kvferry,
        })
    }

    /// `kvferry` with the space-separated `words`.
    pub(super) fn kvferry(&self, words: &str) -> Command {
        let mut command = Command::new(&self.kvferry);
        command
            .args(words.split_whitespace())
            .env("KVFERRY_LOG", "warn");
        command
    }
}

impl Mooncake {
    fn install(kvferry: &Path) -> Result<Self> {
        // Put together here, since pip would build the libraries a second time.
        let our_package = kvferry.with_file_name("python");
        fs::create_dir_all(&our_package)?;
        let source = cargo::root().join("te-python/python/kvferry");
        Command::new("cp")
            .arg("-R")
            .args([&source, &our_package])
            .run()?;
        let module = our_package.join("kvferry/_native.abi3.so");
        fs::copy(kvferry.with_file_name("libkvferry_native.so"), module)?;
        Ok(Self {
            venv: mooncake::install()?,
            our_package,
            uses_rdma: false,
        })
    }

    pub(super) fn on_rdma(&self) -> Self {
        Self {
            uses_rdma: true,
            ..self.clone()
        }
    }

    /// The interpreter that can import both `mooncake` and `kvferry`.
    pub(super) fn python(&self) -> Result<Command> {
        let mut python = Self::command(&self.venv.join("bin/python"))?;
        python
            .env("PYTHONPATH", &self.our_package)
            .env("MC_FORCE_TCP", "1");
        Ok(python)
    }

    /// A native program. The command of the same name runs it as a child, which would outlive a kill.
    pub(super) fn program(&self, name: &str, words: &str) -> Result<Command> {
        let versions = fs::read_dir(self.venv.join("lib"))?.flatten();
        let mut paths = versions.map(|it| it.path().join("site-packages/mooncake").join(name));
        let path = paths.find(|it| it.exists());
        let mut command = Self::command(&path.with_context(|| format!("Mooncake has no {name}"))?)?;
        command.args(words.split_whitespace());
        if !self.uses_rdma {
            // A network namespace does not hide the host's RDMA devices.
            command.env("MC_FORCE_TCP", "1");
        }
        Ok(command)
    }

    fn command(program: &Path) -> Result<Command> {
        let mut command = confined(program)?;
        command.env("MC_TCP_BIND_ADDRESS", "127.0.0.1");
        Ok(command)
    }
}

/// A rival may listen on every interface, and must not take settings from the user's variables.
pub(super) fn confined(program: &Path) -> Result<Command> {
    ensure!(
        isolation::is_isolated()?,
        "not starting {} where other hosts can be reached",
        program.display()
    );
    let mut command = Command::new(program);
    command.env_clear();
    Ok(command)
}
