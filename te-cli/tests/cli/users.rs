//! A cluster on loopback, as the other users of its host see it.

use std::process::{Command, Output};

use te_testkit::{Port, Process, role};
use transport_core::{
    Access, Buffer, Identity, Memory, Remote, Request, SegmentDescriptor, Transport,
};

use crate::{
    descriptor,
    kvferry::{command_under, serve, serve_under},
};

const REASON: &str = "serves only its own user and root";
const SECRET: &str = "KVFERRY_SECRET=the-secret-of-this-cluster";

/// A wrapper that runs a program as another user, who can still reach our files.
fn as_user(id: u32) -> String {
    // Whoever is not root has further users in /etc/subuid.
    let become_root = match rustix::process::geteuid().is_root() {
        true => "",
        false => "unshare --map-auto --map-root-user",
    };
    format!(
        "{become_root} setpriv --reuid={id} --pdeathsig=KILL \
         --inh-caps=+dac_override --ambient-caps=+dac_override"
    )
}

fn run(wrapper: &str, line: &str) -> Output {
    command_under(wrapper, line).output().unwrap()
}

#[test]
fn another_user_is_refused_on_every_port_and_both_ends_say_why() {
    let [admin, metadata, metrics] = [(); 3].map(|()| Port::reserve());
    let (mut master, rpc) = serve(&format!(
        "master --rpc_port=0 --metrics_port={} --enable_http_metadata_server \
         --http_metadata_server_port={}",
        admin.number(),
        metadata.number()
    ));
    let (mut node, peer_port) = serve(&format!(
        "node --master={rpc} --capacity=16MiB --metrics_port={}",
        metrics.number()
    ));
    assert!(
        run("", &format!("put k Cargo.toml --master={rpc}"))
            .status
            .success()
    );

    let (stranger, metadata) = (as_user(1234), metadata.address());
    for line in [
        format!("get k - --master={rpc}"),
        format!("ls --master={rpc}"),
        format!("rm k --master={rpc}"),
        format!("node --capacity=1MiB --master={rpc}"),
        format!("bench --buffer_size=1 --segment_id={peer_port}"),
        format!("bench --buffer_size=1 --segment_id=a --metadata_server=http://{metadata}"),
    ] {
        let output = run(&stranger, &line);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(REASON),
            "{line}: {error}"
        );
    }
    for port in [admin.address(), metadata, metrics.address()] {
        let mut curl = Command::new("env");
        curl.args(stranger.split_whitespace())
            .args(["curl", "-qsi", "--noproxy", "*"]);
        let answer = curl.arg(format!("http://{port}/metrics")).output().unwrap();
        let answer = String::from_utf8_lossy(&answer.stdout);
        assert!(
            answer.starts_with("HTTP/1.0 403") && answer.contains(REASON),
            "{answer}"
        );
    }
    let mut reader =
        Process::role_under(&stranger, read_past_the_peer_port, [descriptor(&peer_port)]);
    for transport in ["tcp:", "local:"] {
        assert!(reader.wait_for_line(transport).contains(REASON));
    }

    for (process, port) in [
        (&mut master, "the master's RPC port"),
        (&mut node, "the peer port"),
    ] {
        let logged = || {
            process
                .output()
                .contains(&format!("to {port} away: the caller is user"))
        };
        te_testkit::eventually(te_testkit::TIMEOUT, logged);
    }
    let value = run("", &format!("get k - --master={rpc}")).stdout;
    assert_eq!(value, std::fs::read("Cargo.toml").unwrap());
}

role!(read_past_the_peer_port);
/// Reads by each transport from a node whose descriptor it knows, as from a metadata store.
#[tokio::main]
async fn read_past_the_peer_port(args: &[String]) {
    let descriptor: SegmentDescriptor = serde_json::from_str(&args[0]).unwrap();
    let us = Identity::new("stranger");
    let transports: [Box<dyn Transport>; 2] = [
        Box::new(
            transport_tcp::TcpTransport::bind(&us, Default::default())
                .await
                .unwrap(),
        ),
        Box::new(
            transport_local::LocalTransport::bind(&us, Default::default())
                .await
                .unwrap(),
        ),
    ];
    for transport in transports {
        let link = transport.open(Remote::new(descriptor.clone())).unwrap();
        let buffer = Buffer::new(Memory::allocate(8).unwrap(), Access::Local);
        let outcomes = link
            .transfer(vec![Request::read(buffer, descriptor.buffers[0].addr)])
            .await;
        println!("{}: {:?}", transport.protocol(), outcomes[0].result());
    }
}

#[test]
fn the_own_user_is_served_and_so_is_root_or_whoever_has_the_secret() {
    let state = tempfile::tempdir().unwrap();
    for (secret, owner, caller) in [
        ("", as_user(1234), as_user(1234)),
        ("", as_user(65_534), as_user(65_534)),
        ("", as_user(1234), as_user(0)),
        (SECRET, as_user(1234), as_user(1235)),
    ] {
        let variables = format!("XDG_STATE_HOME={} {secret}", state.path().display());
        let line = format!("{variables} master --rpc_port=0 --metrics_port=0");
        let (_master, rpc) = serve_under(&owner, &line);
        let _node = serve_under(
            &owner,
            &format!("{secret} node --master={rpc} --capacity=1MiB"),
        );
        let output = run(
            &caller,
            &format!("{secret} put k Cargo.toml --master={rpc}"),
        );
        assert!(output.status.success(), "{caller}: {output:?}");
    }
}
