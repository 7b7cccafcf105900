//! The engine over TCP, with real processes, metadata stores and Prometheus.

#[path = "../common/mod.rs"]
mod common;
mod discovery;
#[allow(unsafe_code)]
mod extremes;
#[allow(unsafe_code)]
mod frozen;
mod metrics;
mod node;
mod same_host;

use common::{Rig, Setup};
use transfer_engine::Protocol;

common::scenarios!(on tcp());

/// The pool is large enough to be striped over two connections.
fn tcp() -> Rig {
    let setup = Setup::new("tcp", "no_such_device", 192 << 10);
    Rig {
        near: setup.clone(),
        far: setup,
        protocol: Protocol::Tcp,
    }
}
