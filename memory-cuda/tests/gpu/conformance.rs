//! The transports' own suite, with the buffers of either end or both on a GPU.

use std::sync::Arc;

use transport_core::{
    Identity, Transport,
    conformance::{Fallback, Side},
};
use transport_local::{LocalConfig, LocalTransport};
use transport_tcp::{TcpConfig, TcpTransport};

async fn tcp(identity: Identity, _: Side) -> Arc<dyn Transport> {
    let transport = TcpTransport::bind(&identity, TcpConfig::default());
    Arc::new(transport.await.unwrap())
}

async fn local(identity: Identity, side: Side) -> Arc<dyn Transport> {
    let local = LocalTransport::bind(&identity, LocalConfig::default()).await;
    Arc::new(Fallback(
        Arc::new(local.unwrap()),
        tcp(identity, side).await,
    ))
}

macro_rules! suite {
    ($name:ident: $start:ident, $initiator:expr, $target:expr) => {
        mod $name {
            use crate::Place::*;

            transport_core::conformance_tests!(super::$start, |side, len| match side {
                super::Side::Initiator => $initiator.memory(len),
                super::Side::Target => $target.memory(len),
            });
        }
    };
}

suite!(from_a_gpu: tcp, Gpu(0), Host);
suite!(to_a_gpu: tcp, Host, Gpu(1));
suite!(between_gpus: tcp, Gpu(2), Gpu(3));
suite!(from_a_gpu_on_one_host: local, Gpu(0), Lent);
suite!(to_a_gpu_on_one_host: local, Host, Gpu(1));
