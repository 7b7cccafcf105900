//! kvferry against the real Mooncake. `cargo xtask test mooncake` installs it, and runs the tests of
//! `rdma` in the lab's guest and the others in a network namespace that has only loopback.

#![cfg(all(feature = "etcd", feature = "rdma"))]

mod bench;
mod discovery;
mod flags;
#[allow(dead_code, reason = "shared with the other test targets")]
#[path = "../cli/kvferry.rs"]
mod kvferry;
mod node;
mod pair;
mod rdma;
mod store;
mod tap;
mod tcp;
mod wheel;
