//! The peer port, which is Mooncake's handshake daemon: one JSON exchange per connection.

mod client;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod server;
mod wire;

pub(crate) use client::Client;
pub(crate) use server::{PEER_PORT, Server, bind};
