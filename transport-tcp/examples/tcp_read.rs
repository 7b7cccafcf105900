//! Reads another transport's memory over loopback.

use transport_tcp::{
    TcpConfig, TcpTransport,
    transport_core::{
        Access, Buffer, Error, Identity, Remote, Request, SegmentDescriptor, Transport,
    },
};

#[tokio::main]
async fn main() -> Result<(), Error> {
    // The target offers a region. Its descriptor is JSON, to be sent to peers by any means.
    let identity = Identity::new("prefill");
    let target = TcpTransport::bind(&identity, TcpConfig::default()).await?;
    let mut page = Buffer::allocate(8, Access::ReadOnly)?;
    page.copy_in(0, b"KV cache")?;
    target.register(&[page.region().clone()]).await?;
    let mut descriptor = SegmentDescriptor::new(&identity);
    target.describe(&mut descriptor);

    let initiator = TcpTransport::bind(&Identity::new("decode"), TcpConfig::default()).await?;
    let addr = descriptor.buffers[0].addr;
    let link = initiator.open(Remote::new(descriptor))?;
    let read = Request::read(Buffer::allocate(8, Access::Local)?, addr);
    for outcome in link.transfer(vec![read]).await {
        let bytes = outcome.into_result()?.to_vec()?;
        assert_eq!(bytes, b"KV cache");
        println!("read {:?}", String::from_utf8_lossy(&bytes));
    }
    Ok(())
}
