//! The transports' own suite over TCP, with the buffers of either end or both on a GPU.

use std::sync::Arc;

use transport_core::{Identity, Transport, conformance::Side};
use transport_tcp::{TcpConfig, TcpTransport};

async fn start(identity: Identity, _: Side) -> Arc<dyn Transport> {
    let transport = TcpTransport::bind(&identity, TcpConfig::default());
    Arc::new(transport.await.unwrap())
}

macro_rules! suite {
    ($name:ident: $initiator:expr, $target:expr) => {
        mod $name {
            use crate::Place::*;

            transport_core::conformance_tests!(super::start, |side, len| match side {
                super::Side::Initiator => $initiator.memory(len),
                super::Side::Target => $target.memory(len),
            });
        }
    };
}

suite!(from_a_gpu: Gpu(0), Host);
suite!(to_a_gpu: Host, Gpu(1));
suite!(between_gpus: Gpu(2), Gpu(3));
