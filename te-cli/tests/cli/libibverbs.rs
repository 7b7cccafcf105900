//! Hosts whose libibverbs is of no use. A command that was linked to it would not even start.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use crate::{
    failure,
    kvferry::{report, serve},
};

#[test]
fn without_a_usable_library_only_rdma_is_lost() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libibverbs.so.1");
    let hidden = format!("LD_LIBRARY_PATH={}", folder.path().display());
    let (_master, master) = serve(&format!("{hidden} master -port=0 --metrics_port=0"));
    let node = format!("node --master {master} --capacity 1MiB");
    let check = |reason: &str| {
        let log = serve(&format!("{hidden} {node}")).0.output();
        let said: Vec<_> = log.lines().filter(|it| it.contains("verbs")).collect();
        assert_eq!(said.len(), 1, "{log}");
        for part in ["using tcp", reason, "install"] {
            assert!(said[0].contains(part), "{log}");
        }

        let refusal = failure(&format!("{hidden} MC_FORCE_HCA=1 {node}"), 1);
        assert!(refusal.contains(reason), "{refusal}");

        let (report, _) = report(&format!("{hidden} doctor"));
        assert_eq!(report["transports"], json!(["local", "tcp"]));
        let findings = report["findings"].to_string();
        assert!(findings.contains(reason), "{findings}");
        assert!(findings.contains("install libibverbs1"), "{findings}");
    };

    fs::write(&library, "").unwrap();
    check("file too short");

    // Any other library is like a release that lacks the calls.
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|it| it.contains("/libc.so"));
    fs::remove_file(&library).unwrap();
    symlink(libc.unwrap(), &library).unwrap();
    check("older than rdma-core 32");
}
