//! Checks that a project outside the checkout can depend on one crate, and needs only Rust.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::cargo::{self, cargo};
use crate::command::CommandExt;

/// Each crate that users pick alone, with the settings of their dependency line.
const CRATES: [(&str, &str); 4] = [
    ("transport-tcp", ""),
    ("metadata", "default-features = false\nfeatures = ['redis']"),
    ("te-metrics", ""),
    ("store-client", ""),
];

/// Crates through which a build script reaches for a compiler, a generator or a system library.
const NATIVE_TOOLS: [&str; 6] = [
    "bindgen",
    "cc",
    "cmake",
    "pkg-config",
    "prost-build",
    "system-deps",
];

pub(crate) fn check() -> Result<()> {
    let head = Command::new("git")
        .args(["rev-parse", "HEAD"])
        .current_dir(cargo::root())
        .read()?;
    let target_dir = cargo::target_dir()?;
    for (name, settings) in CRATES {
        eprintln!("A project that depends on {name} alone");
        let project = tempfile::tempdir()?;
        write_project(project.path(), name, settings, head.trim())?;
        build(project.path(), &target_dir)
            .with_context(|| format!("{name} does not stand alone"))?;
    }
    Ok(())
}

fn write_project(folder: &Path, name: &str, settings: &str, revision: &str) -> Result<()> {
    // A JSON string is a TOML string too.
    let url = json!(format!("file://{}", cargo::root().display()));
    // With the workspace's profile, the dependencies that other steps have compiled serve here.
    let manifest = format!(
        "[workspace]\n\
         [profile.dev.package.'*']\ndebug = false\n\
         [package]\nname = 'standalone'\nedition = '2024'\n\
         [dependencies.{name}]\ngit = {url}\nrev = '{revision}'\n{settings}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    // Our versions, so that another crate's new release cannot fail this commit.
    fs::copy(cargo::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    fs::create_dir(folder.join("src"))?;
    Ok(fs::write(
        folder.join("src/lib.rs"),
        format!("pub use {};\n", name.replace('-', "_")),
    )?)
}

fn build(project: &Path, target_dir: &Path) -> Result<()> {
    // This machine has the system packages, so a build that passes would not prove they are unused.
    let tree = cargo("tree --edges=normal,build --prefix=none")
        .current_dir(project)
        .read()?;
    let native = native_crates(&tree);
    ensure!(
        native.is_empty(),
        "it needs system packages, through {}",
        native.join(", ")
    );
    cargo("check --quiet --target-dir")
        .arg(target_dir)
        .current_dir(project)
        .run()
}

fn native_crates(tree: &str) -> Vec<&str> {
    // Despite its name, linux-raw-sys is constants in Rust.
    let is_native = |name: &&str| {
        NATIVE_TOOLS.contains(name) || (name.ends_with("-sys") && *name != "linux-raw-sys")
    };
    let names = tree
        .lines()
        .filter(|line| !line.ends_with("(*)"))
        .filter_map(|line| line.split(' ').next());
    names.filter(is_native).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crates_that_need_system_packages_are_named() {
        let tree = "standalone v0.0.0\nlibc v0.2.1\nlinux-raw-sys v0.12.1\nibverbs-sys v0.3.2\n\
                    prost v0.14.6\nprost-build v0.14.6\nibverbs-sys v0.3.2 (*)\n";
        assert_eq!(native_crates(tree), ["ibverbs-sys", "prost-build"]);
    }
}
