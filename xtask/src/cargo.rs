//! The checkout, and cargo run inside it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::Deserialize;

use crate::command::CommandExt;

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the checkout")
}

/// `cargo` with the space-separated `words`, at the root of the checkout.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = Command::new("cargo");
    command.current_dir(root()).args(words.split(' '));
    // `cargo run` set these for xtask. Build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// The target folder, wherever the user's settings put it.
pub(crate) fn target_dir() -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Metadata {
        target_directory: PathBuf,
    }
    let metadata = cargo("metadata --no-deps --format-version=1").read()?;
    Ok(serde_json::from_str::<Metadata>(&metadata)?.target_directory)
}

/// Runs a cargo command that builds, and returns the programs that it made or found fresh.
pub(crate) fn build(words: &str) -> Result<Vec<Program>> {
    let mut command = cargo(words);
    command
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit());
    let messages = command.read()?;
    Ok(messages
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect())
}

/// Those of cargo's messages that announce an executable.
#[derive(Deserialize)]
pub(crate) struct Program {
    pub(crate) executable: PathBuf,
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
}

impl Program {
    pub(crate) fn is(&self, kind: &str, name: &str) -> bool {
        self.target.kind == [kind] && self.target.name == name
    }

    /// The folder of its package.
    pub(crate) fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a file is in a folder")
    }

    /// A name that no other target has, such as `te-cli.test.cli`.
    pub(crate) fn label(&self) -> String {
        let package = self.folder().file_name().unwrap_or_default().display();
        let Target { kind, name } = &self.target;
        format!("{package}.{}.{name}", kind.join("-"))
    }

    /// Whether this runs the target's tests, and is not the target itself.
    pub(crate) fn is_harness(&self) -> bool {
        self.profile.test
    }
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    name: String,
}
