//! Servers, child processes and byte patterns for the tests of kvferry.
//!
//! Everything here panics on failure, with what a reader of the test's output needs. Calls block
//! unless they are `async`, and are safe to make inside a runtime. Servers listen on loopback only
//! and end when their value is dropped.

mod authority;
mod browser;
mod etcd;
mod eventually;
#[allow(unsafe_code)]
pub mod gpu;
mod http;
pub mod lab;
mod pattern;
mod port;
mod process;
mod prometheus;
mod redis;
mod relay;
#[allow(unsafe_code)]
mod role;
#[allow(unsafe_code)]
mod spawn;
mod state_home;
mod status;

pub use authority::Authority;
pub use browser::Browser;
pub use etcd::Etcd;
pub use eventually::{TIMEOUT, eventually, eventually_async};
pub use pattern::{Mismatch, assert_pattern, check_pattern, pattern};
pub use port::Port;
pub use process::Process;
pub use prometheus::Prometheus;
pub use redis::Redis;
pub use relay::Relay;
#[doc(hidden)]
pub use role::play_if_asked;
pub use state_home::StateHome;
pub use status::{status_field, status_kib};
