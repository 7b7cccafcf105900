//! Writes to a second transport in this process through the host's RDMA devices, and reads the
//! bytes back.
//!
//! ```sh
//! cargo build -p transport-rdma --example rdma_loopback
//! cargo xtask lab -- target/debug/examples/rdma_loopback
//! ```

use std::{process::ExitCode, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;
use transport_core::{
    Access, Buffer, Handshake, Identity, Remote, Request, Result, SegmentDescriptor, Transport,
};
use transport_rdma::{RdmaConfig, RdmaTransport};

/// Between processes, handshakes cross a socket. The `transfer-engine` crate has one for them.
#[derive(Debug)]
struct InProcess(Arc<RdmaTransport>);

#[async_trait]
impl Handshake for InProcess {
    async fn exchange(&self, message: Value) -> Result<Value> {
        self.0.accept(message).await
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    if let Err(error) = write_and_read_back(b"a block of KV cache").await {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

async fn write_and_read_back(text: &[u8]) -> Result<()> {
    // The target offers some memory, and describes itself.
    let identity = Identity::new("target");
    let mut descriptor = SegmentDescriptor::new(&identity);
    let target = Arc::new(RdmaTransport::new(identity, RdmaConfig::default())?);
    let offered = Buffer::allocate(4096, Access::ReadWrite)?;
    target.register(&[offered.region().clone()]).await?;
    target.describe(&mut descriptor);

    // The initiator needs only that descriptor, and a way to shake hands.
    let initiator = RdmaTransport::new(Identity::new("initiator"), RdmaConfig::default())?;
    let addr = descriptor.buffers[0].addr;
    let handshake = Arc::new(InProcess(target.clone()));
    let link = initiator.open(Remote::new(descriptor).with_handshake(handshake))?;
    let mut sink = Buffer::allocate(2 * text.len(), Access::Local)?;
    initiator.register(&[sink.region().clone()]).await?;
    let mut source = sink.split_to(text.len());
    source.copy_in(0, text)?;

    for request in [Request::write(source, addr), Request::read(sink, addr)] {
        let operation = request.operation();
        let buffer = link.transfer(vec![request]).await.remove(0).into_result()?;
        println!("{operation}: {}", buffer.to_vec()?.escape_ascii());
    }
    initiator.shutdown().await;
    target.shutdown().await;
    Ok(())
}
