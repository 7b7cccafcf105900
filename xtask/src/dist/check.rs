//! Runs the wheels as their users will: on a system that has nothing else, and over RDMA.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{CommandExt, system_tool};
use crate::lab::Lab;
use crate::lab::isolation::{self, on_loopback};
use crate::python::Venv;
use crate::{cargo, downloads};

const DEBIAN: &str = "bullseye";
const PYTHONS: [&str; 2] = ["3.10", "3.13"];
const HEADING: &str = "## Use it from Python";

/// Runs in the root, in a folder that has the wheels and the scripts.
const INSTALL_AND_RUN: &str = r#"
    set -e
    if command -v cc || /sbin/ldconfig -p | grep libibverbs; then
        echo "The root is not bare" >&2
        exit 1
    fi
    "/opt/python$1/bin/python" -m venv "env$1"
    . "env$1/bin/activate"
    pip install --quiet --no-index ./*.whl
    . ./example.sh
    python example.py
    sed s/kvferry.store/mooncake.store/ example.py | python -
    for _ in 1 2 3; do python daemon_threads.py; done
    echo "The example ran on $(python --version), with $(getconf GNU_LIBC_VERSION)"
"#;

const BENCH: &str = "python3 -m kvferry bench --protocol=rdma --verify \
                     --threads=1 --batch_size=4 --duration=2 --buffer_size=1MiB";

pub(super) fn packages(lab: &Lab) -> Vec<&'static str> {
    [&["debootstrap"], isolation::NAMESPACE, &lab.packages()].concat()
}

/// Fails before the build, which is long.
pub(super) fn ensure_possible() -> Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "--check runs debootstrap, which needs root");
    let found = Command::new("micromamba").arg("--version").read();
    found.context("--check takes Python from conda-forge; put micromamba on the PATH")?;
    Ok(())
}

pub(super) fn run(wheels: &[PathBuf], venv: &Venv, lab: &Lab) -> Result<()> {
    in_bare_root(wheels)?;
    over_rdma(wheels, venv, lab)
}

fn in_bare_root(wheels: &[PathBuf]) -> Result<()> {
    let contents = [&[DEBIAN][..], &PYTHONS].concat();
    let root = downloads::installed("bare-root", &contents, make_root)?;
    let folder = tempfile::tempdir_in(root.join("tmp"))?;
    for wheel in wheels {
        let name = wheel.file_name().context("a wheel is a file")?;
        fs::copy(wheel, folder.path().join(name))?;
    }
    let readme = fs::read_to_string(cargo::root().join("README.md"))?;
    for (language, file) in [("sh", "example.sh"), ("python", "example.py")] {
        fs::write(folder.path().join(file), example(&readme, language)?)?;
    }
    let script = include_str!("daemon_threads.py");
    fs::write(folder.path().join("daemon_threads.py"), script)?;

    let inside = Path::new("/").join(folder.path().strip_prefix(&root)?);
    for python in PYTHONS {
        // The master ends with the namespace of its process.
        on_loopback("unshare")
            .args(["--pid", "--kill-child", "--mount-proc", "--root"])
            .args([root.as_path(), Path::new("--wd"), &inside])
            .args(["env", "--ignore-environment", "PATH=/usr/bin:/bin"])
            .arg(format!("HOME={}/env{python}", inside.display()))
            .args(["sh", "-c", INSTALL_AND_RUN, "sh", python])
            .run()?;
    }
    Ok(())
}

fn make_root(root: &Path) -> Result<()> {
    // What debootstrap mounts goes with the namespace, even if it is interrupted.
    system_tool("unshare")
        .args(["--mount", "debootstrap", "--variant=minbase", DEBIAN])
        .arg(root)
        .run()?;
    for python in PYTHONS {
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--always-copy"])
            .args(["--override-channels", "--channel=conda-forge", "--prefix"])
            .arg(root.join(format!("opt/python{python}")))
            .arg(format!("--relocate-prefix=/opt/python{python}"))
            .arg(format!("python={python}"))
            .run()?;
    }
    Ok(())
}

/// The first block of `language` under [`HEADING`].
fn example<'a>(readme: &'a str, language: &str) -> Result<&'a str> {
    let find = || {
        let section = readme.split_once(HEADING)?.1.split("\n## ").next()?;
        let (_, block) = section.split_once(&format!("```{language}\n"))?;
        Some(block.split_once("```")?.0)
    };
    find().with_context(|| format!("README.md has no block of {language} under {HEADING:?}"))
}

fn over_rdma(wheels: &[PathBuf], venv: &Venv, lab: &Lab) -> Result<()> {
    let site = tempfile::tempdir_in(cargo::target_dir()?)?;
    let mut pip = venv.command("pip install --quiet --no-index --target")?;
    pip.arg(site.path()).args(wheels).run()?;

    let mut path = OsString::from("PYTHONPATH=");
    path.push(site.path());
    let mut command = vec!["env".into(), path];
    command.extend(BENCH.split_whitespace().map(OsString::from));
    let status = lab.run(&command)?;
    ensure!(
        status == 0,
        "the bench over RDMA ended with status {status}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_readme_has_the_example() -> Result<()> {
        let readme = include_str!("../../../README.md");
        assert!(example(readme, "sh")?.contains("kvferry master"));
        assert!(example(readme, "python")?.starts_with("from kvferry.store import"));
        assert!(example(readme, "rust").is_err());
        Ok(())
    }
}
