//! Reads a peer's shared memory with one copy.

use transport_core::{
    Access, Buffer, Identity, Memory, Remote, Request, Result, SegmentDescriptor, Transport,
};
use transport_local::{LocalConfig, LocalTransport};

#[tokio::main]
async fn main() -> Result<()> {
    let identity = Identity::new("target");
    let target = LocalTransport::bind(&identity, LocalConfig::default()).await?;
    let mut memory = Memory::allocate(5)?;
    memory.share()?;
    let mut offered = Buffer::new(memory, Access::ReadOnly);
    offered.copy_in(0, b"hello")?;
    target.register(&[offered.region().clone()]).await?;
    let mut descriptor = SegmentDescriptor::new(&identity);
    target.describe(&mut descriptor);

    // As a rule this is another process, which is sent the descriptor.
    let reader = LocalTransport::bind(&Identity::new("reader"), LocalConfig::default()).await?;
    let link = reader.open(Remote::new(descriptor))?;
    let read = Request::read(Buffer::allocate(5, Access::Local)?, offered.addr());
    let buffer = link.transfer(vec![read]).await.remove(0).into_result()?;
    assert_eq!(buffer.to_vec()?, b"hello");
    Ok(())
}
