//! A master with no flag but its ports, its nodes, and a client whose keys are numbers.

use std::{net::SocketAddr, ops::Range};

use store_client::{Client, Error, Pin, PutOptions, RemoveOptions, Stored};
use te_testkit::{
    Port, Process, Relay, StateHome, TIMEOUT, assert_pattern, eventually_async, pattern,
};
use tempfile::TempDir;
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

use crate::kvferry::{command, serve};

const BLOCK: usize = 16 << 10;
/// The blocks that the memory of a node with a disk holds.
pub(super) const IN_MEMORY: usize = 32;

/// What becomes of the master's folder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Kept,
    /// It is deleted at each restart.
    Lost,
    /// It is read-only from the start.
    Unwritable,
    /// One master has another folder, so that the next finds what an earlier one wrote.
    Outdated,
}

impl State {
    pub(super) const ALL: [Self; 4] = [Self::Kept, Self::Lost, Self::Unwritable, Self::Outdated];
}

pub(super) struct Cluster {
    pub(super) master: Process,
    client: Client,
    port: Port,
    state: State,
    home: StateHome,
    disk: TempDir,
}

impl Cluster {
    pub(super) async fn start(state: State) -> Self {
        let (port, home) = (Port::reserve(), StateHome::create());
        home.set_writable(state != State::Unwritable);
        let master = start_master(&port, &home);
        let engine = Engine::start(EngineConfig::default()).await.unwrap();
        let address = port.address().to_string();
        let client = Client::connect(engine, &address, Default::default()).await;
        Self {
            master,
            client: client.unwrap(),
            port,
            state,
            home,
            disk: TempDir::new().unwrap(),
        }
    }

    pub(super) fn master_address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Brings in the master with the other folder, if one is due, and waits until it has its `nodes`.
    pub(super) async fn prepare_state(&mut self, nodes: u64) {
        if self.state == State::Outdated {
            self.master.kill();
            let elsewhere = StateHome::create();
            self.master = start_master(&self.port, &elsewhere);
        }
        self.await_nodes(nodes).await;
    }

    pub(super) fn restart_master(&mut self) {
        self.master.kill();
        match self.state {
            State::Lost => self.home.erase(),
            State::Kept | State::Unwritable | State::Outdated => {}
        }
        self.master = start_master(&self.port, &self.home);
    }

    pub(super) fn node(&self) -> Process {
        start_node(self.master_address())
    }

    pub(super) fn node_through(&self, relay: &Relay) -> Process {
        start_node(relay.address())
    }

    /// Each has the same folder.
    pub(super) fn node_with_disk(&self) -> Process {
        let mut node = self.launch_node_with_disk();
        node.wait_for_line("listening on ");
        node
    }

    /// Does not wait for it to join.
    pub(super) fn launch_node_with_disk(&self) -> Process {
        let (master, capacity) = (self.master_address(), IN_MEMORY * BLOCK);
        let mut node = command(&format!(
            "node --master={master} --capacity={capacity} --disk-capacity=64MiB --disk-dir"
        ));
        node.arg(self.disk.path());
        Process::spawn(node)
    }

    pub(super) async fn await_nodes(&self, count: u64) {
        eventually_async(TIMEOUT, async || {
            (self.client.usage().await).is_ok_and(|usage| usage.donors == count)
        })
        .await;
    }

    /// How many objects are on disk, once those are at least `least`.
    pub(super) async fn await_on_disk(&self, least: usize) -> usize {
        let count = async || self.client.usage().await.unwrap().disk_used_bytes as usize / BLOCK;
        eventually_async(TIMEOUT, async || count().await >= least).await;
        count().await
    }

    pub(super) async fn put(&self, keys: Range<u64>) {
        self.put_with(keys, PutOptions::default()).await;
    }

    pub(super) async fn put_pinned_twice(&self, keys: Range<u64>) {
        let options = PutOptions::default().replicas(2).pin(Pin::Hard);
        self.put_with(keys, options).await;
    }

    /// Whether the master has acknowledged that the key is gone.
    pub(super) async fn remove(&self, key: u64) -> bool {
        let outcome = self.client.remove(key.to_string()).await;
        matches!(outcome, Ok(()) | Err(Error::NotFound))
    }

    /// Whether the master has acknowledged it.
    pub(super) async fn remove_all(&self) -> bool {
        (self.client.remove_all(&RemoveOptions::default()).await).is_ok()
    }

    /// How many of `keys` have their value. Every other must be a miss.
    pub(super) async fn hits(&self, keys: Range<u64>) -> usize {
        let keys: Vec<_> = keys.collect();
        let targets = self.blocks(keys.len()).await;
        let gets = self.client.batch_get(&names(&keys), targets).await;
        let mut hits = 0;
        for (key, get) in keys.into_iter().zip(gets) {
            match get.result {
                Ok(_) => assert_pattern(key, 0, get.buffers[0].bytes().unwrap()),
                Err(Error::NotFound) => continue,
                Err(error) => panic!("the get of {key}: {error}"),
            }
            hits += 1;
        }
        hits
    }

    async fn put_with(&self, keys: Range<u64>, options: PutOptions) {
        for batch in keys.collect::<Vec<_>>().chunks(IN_MEMORY / 2) {
            let mut values = self.blocks(batch.len()).await;
            for (&key, value) in batch.iter().zip(&mut values) {
                pattern(key, 0, value.bytes_mut().unwrap());
            }
            for put in self.client.batch_put(&names(batch), values, &options).await {
                assert!(matches!(put.result.unwrap(), Stored::Written { .. }));
            }
        }
    }

    async fn blocks(&self, count: usize) -> Vec<Buffer> {
        let memory = self.client.engine().allocate(count * BLOCK, Access::Local);
        memory.await.unwrap().into_chunks(BLOCK).collect()
    }
}

fn names(keys: &[u64]) -> Vec<String> {
    keys.iter().map(u64::to_string).collect()
}

fn start_master(port: &Port, home: &StateHome) -> Process {
    let mut command = home.command(env!("CARGO_BIN_EXE_kvferry"));
    command.args(["master", "--metrics_port=0"]);
    command.arg(format!("--rpc_port={}", port.number()));
    let mut master = Process::spawn(command);
    master.wait_for_line("listening on ");
    master
}

fn start_node(master: SocketAddr) -> Process {
    serve(&format!("node --master={master} --capacity=8MiB")).0
}
