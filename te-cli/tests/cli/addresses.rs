//! The ways in which users write where a process listens.

use std::{fs, net::TcpListener, process::Command};

use te_testkit::Port;

use crate::kvferry::{report, serve};

const REPLAY: &str = "replay --requests=20 --protocol=tcp";

#[test]
fn a_store_works_on_ipv6() {
    let (_master, master) = serve("master --rpc_address=::1 --rpc_port=0 --metrics_port=0");
    let flags = format!("--master={master} --local_server_name=[::1]:0");
    let (_node, node) = serve(&format!("node --capacity=16MiB {flags}"));
    assert!(master.starts_with("[::1]:") && node.starts_with("[::1]:"));
    assert!(report(&format!("{REPLAY} {flags}")).0["total_blocks"].as_u64() > Some(0));
}

#[test]
fn a_name_whose_first_address_is_dead_leads_to_the_master_and_to_a_peer() {
    // On a port of the system's choice, another test might be listening at the first address.
    let ports = [Port::reserve(), Port::reserve()];
    let [master, target] = ports.each_ref().map(Port::number);
    let flags = format!("--rpc_address=127.0.0.3 --rpc_port={master} --metrics_port=0");
    let (_master, master) = serve(&format!("master {flags}"));
    let _node = serve(&format!("node --capacity=16MiB --master={master}"));
    let bench = "bench --threads=1 --batch_size=1 --buffer_size=1 --duration=10ms";
    let (_target, target) = serve(&format!(
        "{bench} --mode=target --listen=127.0.0.3:{target}"
    ));

    let hosts = tempfile::NamedTempFile::new().unwrap();
    fs::write(&hosts, "::1 twice.test\n127.0.0.3 twice.test\n").unwrap();
    for line in [
        format!("{REPLAY} --master={master}"),
        format!("{bench} --segment_id={target}"),
    ] {
        let output = Command::new("unshare")
            .args(["--map-root-user", "--mount", "sh", "-c"])
            .arg(r#"mount --bind "$0" /etc/hosts && exec "$@""#)
            .args([hosts.path(), env!("CARGO_BIN_EXE_kvferry").as_ref()])
            .args(line.replace("127.0.0.3", "twice.test").split(' '))
            .output()
            .expect("`unshare` comes with Debian's package util-linux");
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_node_named_by_a_wildcard_stays_on_loopback_with_its_master() {
    let (_master, master) = serve("master --rpc_port=0 --metrics_port=0");
    for wildcard in ["0.0.0.0", "[::]"] {
        let flags = format!("--capacity=1MiB --master={master} --local_server_name={wildcard}");
        let (_node, node) = serve(&format!("node {flags}"));
        let port = node.strip_prefix("127.0.0.1:").unwrap();
        // A listener on the wildcard would have this address too.
        TcpListener::bind(format!("127.0.0.2:{port}")).unwrap();
    }
}
