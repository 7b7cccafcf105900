//! Builds the stand-ins for the CUDA driver ahead, so that no test has to compile anything.

use std::{env, fs, path::Path, process::Command};

/// The folder of each version of the driver, and the flags that leave out what it lacks.
const VERSIONS: [(&str, &[&str]); 3] = [
    ("", &[]),
    ("12.8", &["--cfg=before_cuda_13"]),
    ("12.4", &["--cfg=before_cuda_13", "--cfg=before_cuda_12_8"]),
];

fn main() {
    println!("cargo::rerun-if-changed=libcuda");
    println!("cargo::rustc-check-cfg=cfg(before_cuda_13, before_cuda_12_8)");
    let variable = |name| env::var(name).expect(name);
    let compilers = VERSIONS.map(|(folder, flags)| {
        let folder = Path::new(&variable("OUT_DIR")).join(folder);
        fs::create_dir_all(&folder).expect("a folder for the library");
        Command::new(variable("RUSTC"))
            .args(["--edition=2024", "--crate-type=cdylib", "--crate-name=cuda"])
            .args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=debuginfo"])
            .arg("-Clink-arg=-Wl,-soname,libcuda.so.1")
            .args(flags)
            .args(["--target", &variable("TARGET"), "libcuda/main.rs", "-o"])
            .arg(folder.join("libcuda.so.1"))
            .spawn()
    });
    for compiler in compilers {
        let status = compiler.and_then(|mut compiler| compiler.wait());
        assert!(status.expect("rustc runs").success());
    }
}
