//! Builds the stand-in for the CUDA driver ahead, so that no test has to compile anything.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=libcuda");
    let variable = |name| env::var(name).expect(name);
    let status = Command::new(variable("RUSTC"))
        .args(["--edition=2024", "--crate-type=cdylib", "--crate-name=cuda"])
        .args(["-Copt-level=1", "-Cpanic=abort", "-Cstrip=debuginfo"])
        .arg("-Clink-arg=-Wl,-soname,libcuda.so.1")
        .args(["--target", &variable("TARGET"), "libcuda/main.rs", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("libcuda.so.1"))
        .status();
    assert!(status.expect("rustc runs").success());
}
