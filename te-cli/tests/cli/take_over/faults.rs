//! One of the two nodes fails in the midst of a take-over.

use std::{
    fs,
    io::{Read, Write},
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    process::Command,
};

use store_donor::{Config, Successor, TakeOverError};

use super::*;

const OBJECTS: u64 = 128;

/// A successor that gets as far as a test lets it.
struct Script(UnixStream);

impl Script {
    /// Each request is one byte. `F` asks for the files, `C` for changes and `P` for the pause.
    fn run(node: &Process, requests: &str) -> Self {
        let stream = UnixStream::connect_addr(&socket_of(node)).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut script = Self(stream);
        script.skip_answer();
        script.0.write_all(b"\x89kvnext1").unwrap();
        for request in requests.bytes() {
            script.0.write_all(&[request]).unwrap();
            if request != b'P' {
                script.skip_answer();
            }
            if request == b'F' {
                script.0.read_exact(&mut [0]).unwrap();
            }
        }
        script
    }

    fn skip_answer(&mut self) {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).unwrap();
        let mut answer = vec![0; u32::from_le_bytes(len) as usize];
        self.0.read_exact(&mut answer).unwrap();
    }
}

/// The socket on which `node` listens for a successor.
fn socket_of(node: &Process) -> SocketAddr {
    let files = fs::read_dir(format!("/proc/{}/fd", node.id())).unwrap();
    let files: Vec<_> = files
        .flatten()
        .flat_map(|it| fs::read_link(it.path()))
        .collect();
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let name = sockets.lines().find_map(|line| {
        let (fields, name) = line.split_once(" @kvferry-node-")?;
        let socket = format!("socket:[{}]", fields.rsplit(' ').next()?);
        files.contains(&socket.into()).then_some(name)
    });
    SocketAddr::from_abstract_name(format!("kvferry-node-{}", name.unwrap())).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_old_node_goes_on_wherever_its_successor_ends_or_hangs() {
    let store = Store::start("--capacity=256KiB --disk-dir=DISK --disk-capacity=16MiB").await;
    let (mut old, _) = serve(&store.node);
    put(&store.client, 0..OBJECTS, 0).await;
    let mut version = 0;
    let mut goes_on = async || {
        check(&store.client, 0..OBJECTS, version).await;
        version += 1;
        put(&store.client, 0..OBJECTS, version).await;
    };

    for requests in ["F", "FC", "FCP", "FCPC"] {
        drop(Script::run(&old, requests));
        old.wait_for_line("a take-over failed");
        goes_on().await;
    }
    let _hanging = Script::run(&old, "FCPC");
    old.wait_for_line("a take-over failed");
    goes_on().await;

    // It asks for the switch, and ends before the old node has fenced its writers, and then after.
    for how in [Shutdown::Write, Shutdown::Read] {
        let mut script = Script::run(&old, "FCPC");
        old.freeze();
        script.0.write_all(b"R").unwrap();
        script.0.shutdown(how).unwrap();
        old.thaw();
        old.wait_for_line("failed at its last step");
        old.wait_for_line("INFO joined");
        goes_on().await;
    }
    let _new = store.replace(old, "");
    check(&store.client, 0..OBJECTS, version).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_successor_is_served_at_a_time_and_none_outlives_a_crash_before_the_switch() {
    let store = Store::start("--capacity=1MiB").await;
    let (mut old, _) = serve(&store.node);
    put(&store.client, 0..10, 0).await;
    let config = Config::new(1 << 20);
    let successor = Successor::prepare(EngineConfig::default(), &store.address, &config);
    let successor = successor.await.unwrap();
    let error = failure(&format!("{} --take-over", store.node), 1);
    assert!(error.contains("another node is taking it over"), "{error}");

    old.kill();
    assert!(matches!(
        successor.take_over().await,
        Err(TakeOverError::Io(_))
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_that_is_not_the_nodes_user_is_told_nothing() {
    let store = Store::start("--capacity=1MiB").await;
    // In a namespace that maps no user, every caller is a stranger.
    let mut node = Command::new("unshare");
    node.args(["--user", env!("CARGO_BIN_EXE_kvferry")]);
    node.args(store.node.split_whitespace());
    let mut node = Process::spawn(node);
    node.wait_for_line("listening on ");

    let mut stream = UnixStream::connect_addr(&socket_of(&node)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}
