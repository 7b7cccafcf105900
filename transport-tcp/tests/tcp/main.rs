//! The TCP transport against itself, and against sockets that the tests script.

mod guarded;
mod merged;
mod scripted;
mod spliced;
mod wire;

use std::sync::Arc;

use transport_core::{Identity, Transport, conformance::Side};
use transport_tcp::{TcpConfig, TcpTransport};

async fn start(identity: Identity, _: Side) -> Arc<dyn Transport> {
    Arc::new(
        TcpTransport::bind(&identity, TcpConfig::default())
            .await
            .unwrap(),
    )
}

transport_core::conformance_tests!(start);

/// A frame header, put together apart from the code under test.
fn header(len: u64, addr: u64, opcode: u8) -> Vec<u8> {
    [len, addr, opcode.into()].map(u64::to_le_bytes).concat()
}

fn status(code: u64) -> [u8; 8] {
    (0x4D43_5456 << 32 | code).to_le_bytes()
}
