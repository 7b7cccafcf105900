//! A real Mooncake node: `node.py`, in a process of its own.

use std::fs;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use te_testkit::Process;
use tempfile::NamedTempFile;
use transfer_engine::{Operation, Protocol};

use crate::discovery::PEER_TO_PEER;
use crate::wheel;

/// Mooncake's device in the guest. It knows no map of the cables and never gives up on a path that
/// has none, so each node keeps to one.
pub(crate) const THEIR_DEVICE: &str = "rxe_b0";
/// The other end of that cable.
pub(crate) const OUR_DEVICE: &str = "rxe_a0";

/// The variable that makes it send version 1 frames over TCP.
pub(crate) const FIRST_FRAME_VERSION: (&str, &str) = ("MC_TCP_PROTO", "1");

/// Its calls block, so a kvferry node that is to answer it needs a runtime with threads of its own.
pub(crate) struct Mooncake {
    process: Process,
    pub(crate) name: String,
    /// With version 1 frames it reports a write, and sends its notify, once the bytes are sent.
    pub(crate) writes_unconfirmed: bool,
}

impl Mooncake {
    pub(crate) fn start(metadata: &str, protocol: Protocol, variables: &[(&str, &str)]) -> Self {
        let name = match metadata {
            PEER_TO_PEER => "127.0.0.1",
            _ => "mooncake-node",
        };
        let mut python = wheel::python();
        python.envs(variables.iter().copied());
        python.arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/mooncake/node.py"
        ));
        python.args([name, metadata, protocol.as_str()]);
        python.arg(match protocol {
            Protocol::Rdma => THEIR_DEVICE,
            _ => "",
        });
        let mut node = Self {
            process: Process::spawn(python),
            name: name.to_owned(),
            writes_unconfirmed: variables.contains(&FIRST_FRAME_VERSION),
        };
        let port: u16 = node.call(json!(["port"]));
        if metadata == PEER_TO_PEER {
            node.name = format!("{name}:{port}");
        }
        node
    }

    pub(crate) fn allocate(&mut self, len: usize) -> u64 {
        self.call(json!(["allocate", len]))
    }

    /// Replaces the whole region at `addr`.
    pub(crate) fn load(&mut self, addr: u64, bytes: &[u8]) {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        self.call(json!(["load", addr, file.path()]))
    }

    pub(crate) fn bytes(&mut self, addr: u64) -> Vec<u8> {
        let file = NamedTempFile::new().unwrap();
        self.call::<()>(json!(["save", addr, file.path()]));
        fs::read(&file).unwrap()
    }

    /// Runs a batch of (local address, remote address, length), and returns whether it succeeded.
    pub(crate) fn transfer(
        &mut self,
        peer: &str,
        operation: Operation,
        requests: &[(u64, u64, usize)],
        notify: Option<(&str, &str)>,
    ) -> bool {
        let call = json!(["transfer", peer, operation.as_str(), requests, notify]);
        self.call::<i32>(call) == 0
    }

    /// The first address in the descriptor of `peer`, as Mooncake has decoded it.
    pub(crate) fn first_buffer(&mut self, peer: &str) -> u64 {
        self.call(json!(["first_buffer", peer]))
    }

    pub(crate) fn probe(&mut self, peer: &str) -> bool {
        self.call::<i32>(json!(["probe", peer])) == 0
    }

    pub(crate) fn take_notifies(&mut self) -> Vec<(String, String)> {
        self.call(json!(["notifies"]))
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill();
    }

    fn call<T: DeserializeOwned>(&mut self, call: Value) -> T {
        const MARK: &str = "answer: ";
        self.process.send_line(&call.to_string());
        let line = self.process.wait_for_line(MARK);
        serde_json::from_str(line.split_once(MARK).unwrap().1).unwrap()
    }
}
