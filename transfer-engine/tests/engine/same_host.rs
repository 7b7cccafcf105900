//! When the engine reads through shared memory, and what it does where it cannot.

use std::{env, io, process::Command};

use te_testkit::{Port, Process, assert_pattern, pattern, role};
use tokio::runtime::Runtime;
use transfer_engine::{
    Access, Buffer, Engine, EngineConfig, Memory, Outcome, Peer, Protocol, Request, TransferError,
};

use crate::common::{assert_matches, run};

const LEN: usize = 3 << 20;
const ANY_PORT: &str = "127.0.0.1:0";

async fn engine(protocols: &str, listen: &str) -> Engine {
    let mut config = EngineConfig::default();
    config.protocols = protocols.parse().unwrap();
    config.listen = listen.parse().unwrap();
    Engine::start(config).await.unwrap()
}

async fn offer(engine: &Engine, seed: u64) -> Buffer {
    let memory = engine.make_public(Memory::allocate(LEN).unwrap());
    let (mut buffer, mut bytes) = (Buffer::new(memory, Access::ReadWrite), vec![0; LEN]);
    pattern(seed, 0, &mut bytes);
    buffer.copy_in(0, &bytes).unwrap();
    engine.register(&[buffer.region().clone()]).await.unwrap();
    buffer
}

async fn read(peer: &Peer, addr: u64) -> Outcome {
    let buffer = Buffer::allocate(LEN, Access::Local).unwrap();
    run(peer, Request::read(buffer, addr)).await
}

/// The transport that brought what was offered under `seed`.
async fn carrier_of(peer: &Peer, addr: u64, seed: u64) -> Protocol {
    let outcome = read(peer, addr).await;
    outcome.result().unwrap();
    assert_pattern(seed, 0, outcome.buffer().bytes().unwrap());
    outcome.protocol().unwrap()
}

role!(target);
fn target(args: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let engine = engine("local,tcp", &args[0]).await;
        let _offered = offer(&engine, 1).await;
        println!("ready as {}", engine.name());
        io::stdin().lines().count();
    });
}

async fn open(engine: &Engine, target: &mut Process) -> (Peer, u64) {
    let name = target.wait_for_line("ready as ").replace("ready as ", "");
    let peer = engine.open(&name).await.unwrap();
    let addr = peer.descriptor().buffers[0].addr;
    (peer, addr)
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_memory_is_read_in_place_if_both_ends_allow_that() {
    for (near, far, expected) in [
        ("auto", "auto", Protocol::Local),
        ("local,tcp", "auto", Protocol::Local),
        ("tcp", "auto", Protocol::Tcp),
        ("auto", "tcp", Protocol::Tcp),
    ] {
        let (near, far) = (engine(near, ANY_PORT).await, engine(far, ANY_PORT).await);
        let peer = near.open(far.name()).await.unwrap();
        // After the opening, so that the link must learn of it.
        let offered = offer(&far, 1).await;
        assert_eq!(carrier_of(&peer, offered.addr(), 1).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_cross_no_socket_either_and_an_unregistered_region_is_refused() {
    let near = engine("local,tcp", ANY_PORT).await;
    let far = engine("local,tcp", ANY_PORT).await;
    let (offered, source) = (offer(&far, 1).await, offer(&near, 2).await);
    let (peer, addr) = (near.open(far.name()).await.unwrap(), offered.addr());
    assert_eq!(carrier_of(&peer, addr, 1).await, Protocol::Local);

    let written = run(&peer, Request::write(source, addr)).await;
    assert_eq!(written.protocol(), Some(Protocol::Local));
    assert_eq!(carrier_of(&peer, addr, 2).await, Protocol::Local);

    far.unregister(&[offered.region().clone()]).await.unwrap();
    let refused = read(&peer, addr).await;
    assert_matches!(refused.result(), Err(TransferError::OutOfRange { .. }));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_death_and_a_restart_are_noticed_though_the_memory_was_mapped() {
    let (near, port) = (engine("local,tcp", ANY_PORT).await, Port::reserve());
    let start = || Process::role(target, [format!("127.0.0.1:{}", port.number())]);
    let mut first = start();
    let (peer, addr) = open(&near, &mut first).await;
    assert_eq!(carrier_of(&peer, addr, 1).await, Protocol::Local);
    first.kill();
    let failed = read(&peer, addr).await;
    assert_matches!(failed.result(), Err(TransferError::Unreachable { .. }));

    let mut second = start();
    second.wait_for_line("ready as ");
    let failed = read(&peer, addr).await;
    assert_matches!(failed.result(), Err(TransferError::Stale { .. }));
    let peer = near.open(peer.name()).await.unwrap();
    let addr = peer.descriptor().buffers[0].addr;
    assert_eq!(carrier_of(&peer, addr, 1).await, Protocol::Local);
}

const UNSHARE: &str = "unshare --map-root-user";

#[tokio::test(flavor = "multi_thread")]
async fn a_container_that_shares_the_network_shares_memory_unless_it_gets_no_memfd() {
    let near = engine("local,tcp", ANY_PORT).await;
    let contained = format!("{UNSHARE} --mount --ipc --pid --kill-child");
    for (wrapper, expected) in [
        (&*contained, Protocol::Local),
        ("prlimit --fsize=4096", Protocol::Tcp),
    ] {
        let mut far = Process::role_under(wrapper, target, [ANY_PORT]);
        let (peer, addr) = open(&near, &mut far).await;
        assert_eq!(carrier_of(&peer, addr, 1).await, expected, "{wrapper}");
    }
}

role!(cramped_reader);
/// Leaves itself too little address space for the target's memory.
fn cramped_reader(_: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let near = engine("local,tcp", ANY_PORT).await;
        let far = engine("local,tcp", ANY_PORT).await;
        let vast = far.make_public(Memory::allocate(1 << 30).unwrap());
        let vast = Buffer::new(vast, Access::ReadOnly);
        far.register(&[vast.region().clone()]).await.unwrap();
        let peer = near.open(far.name()).await.unwrap();
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
        let (pid, limit) = (std::process::id(), pages * 4096 + (1 << 29));
        sh(&format!("prlimit --pid {pid} --as={limit}"));

        for _ in 0..2 {
            let outcome = read(&peer, vast.addr()).await;
            outcome.result().unwrap();
            assert_eq!(outcome.protocol(), Some(Protocol::Tcp));
        }
    });
}

#[test]
fn a_reader_that_cannot_map_the_memory_falls_back() {
    let mut reader = Process::role(cramped_reader, [""; 0]);
    assert!(reader.wait().success(), "{}", reader.output());
}

role!(wired_target);
fn wired_target(_: &[String]) {
    println!("waiting for the cable");
    io::stdin().lines().next();
    sh("ip address add 10.0.0.2/24 dev far && ip link set far up");
    target(&["10.0.0.2:0".to_owned()]);
}

role!(wired_reader);
fn wired_reader(_: &[String]) {
    let mut far = Process::role_under("unshare --net", wired_target, [""; 0]);
    far.wait_for_line("waiting for the cable");
    sh(&format!(
        "ip link add name near type veth peer name far netns {} && \
         ip address add 10.0.0.1/24 dev near && ip link set near up",
        far.id()
    ));
    far.send_line("");
    Runtime::new().unwrap().block_on(async {
        let near = engine("local,tcp", "10.0.0.1:0").await;
        let (peer, addr) = open(&near, &mut far).await;
        assert!(
            peer.descriptor()
                .shared
                .as_ref()
                .is_some_and(|it| it.len() == 1)
        );
        assert_eq!(carrier_of(&peer, addr, 1).await, Protocol::Tcp);
    });
}

/// Two new namespaces, with a cable between them and no other way out.
#[test]
fn a_peer_in_another_network_namespace_is_read_over_tcp() {
    let mut reader = Process::role_under(&format!("{UNSHARE} --net"), wired_reader, [""; 0]);
    assert!(reader.wait().success(), "{}", reader.output());
}

fn sh(script: &str) {
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap());
    let status = Command::new("sh")
        .args(["-c", script])
        .env("PATH", path)
        .status();
    assert!(status.unwrap().success(), "{script}");
}
