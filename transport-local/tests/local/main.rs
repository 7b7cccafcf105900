//! The same-host transport, within one process and between two.

mod mapped;
#[allow(unsafe_code)]
mod processes;
mod writes;

use std::sync::Arc;

use te_testkit::pattern;
use transport_core::{
    Access, Buffer, Identity, Link, Memory, Outcome, Request, SegmentDescriptor, Transport,
    conformance::{Fallback, Side},
};
use transport_local::{LocalConfig, LocalTransport};
use transport_tcp::{TcpConfig, TcpTransport};

async fn start(identity: Identity, _: Side) -> Arc<dyn Transport> {
    let tcp = TcpTransport::bind(&identity, TcpConfig::default()).await;
    let local = LocalTransport::bind(&identity, LocalConfig::default()).await;
    Arc::new(Fallback(Arc::new(local.unwrap()), Arc::new(tcp.unwrap())))
}

fn shared(_: Side, len: usize) -> Memory {
    let mut memory = Memory::allocate(len).unwrap();
    memory.share().unwrap();
    memory
}

transport_core::conformance_tests!(start, shared);

/// The length of what a [`Node`] offers: a few sub-batches, and no whole number of pages.
const LEN: usize = (5 << 20) + 77;

/// A transport with no fallback, so that whatever succeeds has crossed no socket.
struct Node {
    identity: Identity,
    transport: LocalTransport,
}

impl Node {
    async fn start(config: LocalConfig) -> Self {
        let identity = Identity::new("node");
        let transport = LocalTransport::bind(&identity, config).await.unwrap();
        Self {
            identity,
            transport,
        }
    }

    async fn offer(&self, seed: u64, access: Access) -> Buffer {
        let (mut buffer, mut bytes) =
            (Buffer::new(shared(Side::Target, LEN), access), vec![0; LEN]);
        pattern(seed, 0, &mut bytes);
        buffer.copy_in(0, &bytes).unwrap();
        let regions = [buffer.region().clone()];
        self.transport.register(&regions).await.unwrap();
        buffer
    }

    fn descriptor(&self) -> SegmentDescriptor {
        let mut descriptor = SegmentDescriptor::new(&self.identity);
        self.transport.describe(&mut descriptor);
        descriptor
    }
}

fn read_of(addr: u64, len: usize) -> Request {
    Request::read(Buffer::allocate(len, Access::Local).unwrap(), addr)
}

async fn run(link: &Arc<dyn Link>, request: Request) -> Outcome {
    link.transfer(vec![request]).await.remove(0)
}

macro_rules! assert_fails {
    ($outcome:expr, $pattern:pat) => {
        match &$outcome {
            outcome => assert!(matches!(outcome.result(), Err($pattern)), "{outcome:?}"),
        }
    };
}
use assert_fails;
