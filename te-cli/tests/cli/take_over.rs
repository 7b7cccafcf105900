//! A new node takes over the running one.

mod faults;
mod load;

use std::{ops::Range, os::unix::net::UnixDatagram};

use rustix::process::{Pid, Signal, kill_process};
use store_client::{AttachInfo, Client, PutOptions};
use store_protocol::{Call, ClientInfo, PutStart, Reply, ToMaster};
use te_testkit::{Port, Process, Redis, TIMEOUT, assert_pattern, eventually, pattern};
use tempfile::TempDir;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, LinkToken, Protocols, Request};

use crate::{
    failure,
    kvferry::{command, serve},
    master::ask,
};

const BLOCK: usize = 4 << 10;
const BATCH: u64 = 64;

/// A master, a client, and the command line of a node.
struct Store {
    _master: Process,
    address: String,
    client: Client,
    node: String,
    folder: TempDir,
}

impl Store {
    /// In `flags`, `DISK` stands for a folder.
    async fn start(flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().to_str().unwrap();
        let (master, address) = serve(&format!(
            "XDG_STATE_HOME={path} master --port=0 --metrics_port=0 --default_kv_lease_ttl=0"
        ));
        let flags = flags.replace("DISK", &format!("{path}/disk"));
        Self {
            _master: master,
            client: connect(&address, "auto").await,
            node: format!("node --master={address} {flags}"),
            address,
            folder,
        }
    }

    /// Returns once the `old` node has ended, as it must, well.
    fn replace(&self, mut old: Process, flags: &str) -> (Process, String) {
        let new = serve(&format!("{} --take-over {flags}", self.node));
        assert!(old.wait().success());
        new
    }
}

async fn connect(master: &str, protocols: &str) -> Client {
    let mut config = EngineConfig::default();
    config.protocols = protocols.parse::<Protocols>().unwrap();
    let engine = Engine::start(config).await.unwrap();
    let client = Client::connect(engine, master, Default::default());
    client.await.unwrap()
}

/// The keys in batches, each key with a block of memory.
fn batches(keys: Range<u64>) -> impl Iterator<Item = (Vec<String>, Range<u64>, Vec<Buffer>)> {
    keys.clone().step_by(BATCH as usize).map(move |first| {
        let batch = first..keys.end.min(first + BATCH);
        let names: Vec<_> = batch.clone().map(|it| format!("{it:064}")).collect();
        let memory = Buffer::allocate(names.len() * BLOCK, Access::Local).unwrap();
        (names, batch, memory.into_chunks(BLOCK).collect())
    })
}

/// Gives each key the pattern that its number and `version` decide.
async fn put(client: &Client, keys: Range<u64>, version: u64) {
    for (names, keys, mut blocks) in batches(keys) {
        for (key, block) in keys.zip(&mut blocks) {
            pattern(version << 32 | key, 0, block.bytes_mut().unwrap());
        }
        let options = PutOptions::default().replace(true);
        for outcome in client.batch_put(&names, blocks, &options).await {
            outcome.result.unwrap();
        }
    }
}

/// Each key must have `version`, in every byte.
async fn check(client: &Client, keys: Range<u64>, version: u64) {
    for (names, keys, blocks) in batches(keys) {
        for (key, outcome) in keys.zip(client.batch_get(&names, blocks).await) {
            assert_eq!(outcome.result.unwrap().len, BLOCK);
            assert_pattern(version << 32 | key, 0, outcome.buffers[0].bytes().unwrap());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_successor_has_the_ports_and_the_name_and_can_be_replaced_in_turn() {
    let (redis, [peer, loopback, metrics]) = (Redis::start(), [(); 3].map(|()| Port::reserve()));
    let store = Store::start(&format!(
        "--capacity=1MiB --metadata_server={} --local_server_name=lender --listen=127.0.0.2:{} \
         --loopback-port={} --metrics_host=127.0.0.1 --metrics_port={}",
        redis.url(),
        peer.number(),
        loopback.number(),
        metrics.number(),
    ))
    .await;
    let (first, address) = serve(&store.node);
    put(&store.client, 0..100, 1).await;
    let at_loopback = loopback.address().into();
    let open = || store.client.engine().open_at(&at_loopback);
    let earlier = open().await.unwrap();

    let (second, _) = store.replace(first, "");
    let (mut third, new_address) = store.replace(second, "");
    assert_eq!(new_address, address);
    check(&store.client, 0..100, 1).await;
    assert!(earlier.probe().await.is_err());
    let node = open().await.unwrap();
    assert_eq!(
        AttachInfo::fetch(&node).await.unwrap().unwrap().master,
        store.address
    );
    assert_eq!(ask(&metrics, "GET /metrics").0, 200);

    let records = || redis.cli(&["KEYS", "*lender"]).matches("lender").count();
    assert_eq!(records(), 2);
    assert!(third.terminate().success());
    assert_eq!(records(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_that_began_under_the_old_node_writes_nothing_after_the_switch() {
    let store = Store::start("--capacity=4KiB").await;
    let (_old, address) = serve(&store.node);
    let dialled = store_protocol::dial(&store.address, None, ClientInfo::default());
    let (sender, mut receiver, _) = dialled.await.unwrap();
    let start = PutStart {
        keys: ["late"].iter().collect(),
        lens: vec![BLOCK as u64],
        replicas: 1,
        ..PutStart::default()
    };
    sender
        .send(&ToMaster::new(1, Call::PutStart(start)))
        .unwrap();
    let Some(Reply::Located(located)) = receiver.next().await.unwrap().reply else {
        panic!("the put was refused");
    };
    let store_protocol::Id { epoch, serial } = located.token.unwrap();
    let addr = located.objects[0].placements[0].extents[0].addr;
    let node = store.client.engine().open(&address).await.unwrap();
    let writer = node.with_token(LinkToken { epoch, serial }).unwrap();
    let write = async || {
        let zeros = Buffer::allocate(BLOCK, Access::Local).unwrap();
        writer.submit(vec![Request::write(zeros, addr)]).await[0]
            .result()
            .is_ok()
    };
    assert!(write().await);

    let _new = serve(&format!("{} --take-over", store.node));
    assert!(!write().await);
    put(&store.client, 0..1, 1).await;
    assert!(!write().await);
    check(&store.client, 0..1, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_get_that_was_sent_to_the_old_node_goes_on_at_the_new_one() {
    let store = Store::start("--capacity=1MiB").await;
    let (old, _) = serve(&store.node);
    put(&store.client, 0..BATCH, 1).await;

    // Nothing runs on this runtime between the get's two phases, so it dials only after the switch.
    tokio::task::block_in_place(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        let client = runtime.block_on(connect(&store.address, "tcp"));
        let (names, _, blocks) = batches(0..BATCH).next().unwrap();
        let get = runtime.block_on(client.batch_get_submit(&names, blocks));
        let _new = serve(&format!("{} --take-over", store.node));
        drop(old);
        for outcome in runtime.block_on(client.batch_get_complete(get)) {
            assert_eq!(outcome.result.unwrap().len, BLOCK);
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn other_settings_are_refused_and_the_running_node_goes_on() {
    let store = Store::start("--capacity=1MiB --disk-dir=DISK --disk-capacity=4MiB").await;
    let refusal = |flags: &str| failure(&format!("{} --take-over {flags}", store.node), 1);
    assert!(refusal("").contains("no node of the master"));

    let (old, address) = serve(&store.node);
    put(&store.client, 0..100, 1).await;
    let (unused, secret) = (Port::reserve(), store.folder.path().join("secret"));
    std::fs::write(&secret, "a secret that is long enough").unwrap();
    for (flags, reason) in [
        ("--capacity=2MiB".to_owned(), "a capacity of 1048576 bytes"),
        ("--disk-capacity=8MiB".to_owned(), "a disk of 4194304 bytes"),
        (
            format!("--disk-dir={}", store.folder.path().display()),
            "kvferry-0",
        ),
        (
            format!("--master={}", unused.address()),
            "no node of the master",
        ),
        (
            format!("--listen={}", unused.address()),
            "does not listen on",
        ),
        (
            format!("--loopback-port={}", unused.number()),
            "another loopback port",
        ),
        (
            format!("--secret_file={}", secret.display()),
            "cluster secret",
        ),
    ] {
        let error = refusal(&flags);
        assert!(error.contains(reason), "{flags}: {error}");
    }
    check(&store.client, 0..100, 1).await;
    store.replace(old, &format!("--listen={address}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_like_nodes_the_address_picks_one() {
    let store = Store::start("--capacity=1MiB").await;
    let [(first, address), (_second, other)] = [(); 2].map(|()| serve(&store.node));
    let error = failure(&format!("{} --take-over", store.node), 1);
    assert!(
        error.contains(&address) && error.contains(&other),
        "{error}"
    );
    assert_eq!(
        store.replace(first, &format!("--listen={address}")).1,
        address
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_returns_once_the_successor_serves_and_systemd_is_told_of_it() {
    let store = Store::start("--capacity=1MiB").await;
    let path = store.folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let (mut old, _) = serve(&format!("NOTIFY_SOCKET={} {}", path.display(), store.node));
    put(&store.client, 0..100, 1).await;

    let reload = format!("{} --take-over --detach", store.node);
    assert!(failure(&format!("{reload} --capacity=2MiB"), 1).contains("a capacity of"));
    let status = command(&reload)
        .stderr(std::process::Stdio::null())
        .status();
    let mut state = [0; 64];
    let len = systemd.recv(&mut state).unwrap();
    let process = str::from_utf8(&state[..len])
        .unwrap()
        .strip_prefix("MAINPID=");
    let successor = Detached(Pid::from_raw(process.unwrap().parse().unwrap()).unwrap());
    assert!(status.unwrap().success() && old.wait().success());
    check(&store.client, 0..100, 1).await;

    drop(successor);
    let status = format!("status --master={}", store.address);
    eventually(TIMEOUT, || {
        command(&status).output().unwrap().status.code() == Some(3)
    });
}

/// A node that is not this process's child.
struct Detached(Pid);

impl Drop for Detached {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}
