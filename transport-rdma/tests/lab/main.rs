//! The transport on real verbs. These tests share the machine's devices, so run one at a time.

mod cables;
mod metrics;
mod pods;
mod processes;
mod queues;
#[path = "../support/mod.rs"]
#[expect(dead_code, reason = "shared with the tests on the simulated fabric")]
mod support;

use te_testkit::lab;
use transport_core::{Identity, conformance::Side};
use transport_rdma::{RdmaConfig, RdmaTransport};

use self::support::Peer;

const MIB: usize = 1 << 20;

fn config(devices: Vec<String>) -> RdmaConfig {
    let mut config = RdmaConfig::default();
    config.devices = devices;
    // An emulated CPU on a busy host can stand still for a long time.
    config.timeout = te_testkit::TIMEOUT;
    config
}

fn peer(name: &str, config: RdmaConfig) -> Peer {
    let identity = Identity::new(name);
    let transport = RdmaTransport::new(identity.clone(), config).unwrap();
    Peer::new(identity, transport)
}

mod conformance {
    use super::*;

    async fn start(identity: Identity, side: Side) -> Peer {
        let devices = match side {
            Side::Initiator => lab::side_a(),
            Side::Target => lab::side_b(),
        };
        let transport = RdmaTransport::new(identity.clone(), config(devices));
        Peer::new(identity, transport.unwrap())
    }

    transport_core::conformance_tests!(
        #[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
        start
    );
}
