//! Who serves Mooncake's names in the Python environment that this command runs from.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use te_net::text::escaped;
use tokio::{process::Command, time::timeout};

use super::findings::Findings;
use crate::child::Launcher;

/// An interpreter on a network file system is slow to start.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// Its first line keeps files in the working directory from being imported.
const PROBE: &str = concat!(
    "import sys; sys.path = [folder for folder in sys.path if folder]\n",
    include_str!("mooncake_names.py")
);
const REINSTALL: &str = "Install kvferry-mooncake-compat again, with pip's --force-reinstall.";

/// What `mooncake_names.py` prints.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct MooncakeNames {
    served_by: Option<Server>,
    /// Why `mooncake.store` and `mooncake.engine` cannot be imported.
    error: Option<String>,
    compat: Compat,
    /// Mooncake's distributions, with their versions.
    distributions: Vec<String>,
    missing_commands: Vec<String>,
    /// Commands for which the PATH leads to another program than this environment's.
    hidden_commands: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Server {
    Kvferry,
    Mooncake,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Compat {
    Absent,
    NotLoaded,
    SwitchedOff,
    Serving,
}

impl MooncakeNames {
    /// `None` for a program that is not part of a Python environment.
    pub(super) async fn examine(launcher: &Launcher, findings: &mut Findings) -> Option<Self> {
        let names = Self::probe(launcher.python()?).await.inspect_err(|error| {
            findings.problem(
                format!("cannot tell who serves Mooncake's names: {error:#}"),
                "See whether `python -c 'import mooncake.store'` works.",
            );
        });
        names.inspect(|names| names.judge(findings)).ok()
    }

    /// In a new interpreter, which sees what a framework's would.
    async fn probe(mut python: Command) -> Result<Self> {
        let output = python.args(["-c", PROBE]).kill_on_drop(true).output();
        let output = timeout(PROBE_TIMEOUT, output)
            .await
            .context("no answer")??;
        ensure!(output.status.success(), "Python's {}", output.status);
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn judge(&self, findings: &mut Findings) {
        match self.compat {
            Compat::Absent if self.served_by.is_none() => return,
            Compat::Absent => {
                return findings.warning(
                    "frameworks in this environment use Mooncake, not kvferry",
                    "Install kvferry-mooncake-compat.",
                );
            }
            Compat::NotLoaded => findings.problem(
                "kvferry-mooncake-compat is installed, but Python does not run its import hook",
                "Install it into the environment itself: Python reads no .pth file on PYTHONPATH.",
            ),
            Compat::SwitchedOff => findings.warning(
                "KVFERRY_SERVE_MOONCAKE leaves Mooncake's names to Mooncake",
                "Unset it for kvferry to serve them.",
            ),
            Compat::Serving if self.served_by == Some(Server::Mooncake) => findings.problem(
                "another import hook gives Mooncake's names back to Mooncake",
                "Look through the .pth files and sitecustomize.py of this environment.",
            ),
            Compat::Serving => {}
        }
        if let Some(error) = &self.error {
            findings.problem(format!("`mooncake` cannot be imported: {error}"), REINSTALL);
        }
        if !self.missing_commands.is_empty() {
            let commands = self.missing_commands.join(", ");
            findings.problem(
                format!("{commands} are missing, as after uninstalling Mooncake"),
                REINSTALL,
            );
        }
        for (command, path) in &self.hidden_commands {
            findings.warning(
                format!("`{command}` runs {path}, which is not this environment's"),
                "Put this environment first on the PATH, or remove that program.",
            );
        }
    }
}

impl fmt::Display for MooncakeNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.served_by {
            Some(Server::Kvferry) => "Mooncake's names: served by kvferry",
            Some(Server::Mooncake) => "Mooncake's names: served by Mooncake",
            None => "Mooncake's names: not served",
        })?;
        match &self.distributions[..] {
            [] => writeln!(f),
            found => writeln!(f, " (installed: {})", escaped(found.join(", "))),
        }
    }
}
