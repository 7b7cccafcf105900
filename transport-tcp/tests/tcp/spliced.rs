//! Reads of public memory, whose pages the target hands to the kernel by reference.

use std::net::SocketAddr;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use transport_core::{Access, Buffer, Identity, Memory, Transport};
use transport_tcp::{TcpConfig, TcpTransport};

use crate::{header, status};

/// More than the sockets' buffers and a pipe hold together.
const LEN: usize = 24 << 20;

async fn offer() -> (TcpTransport, Buffer, Vec<u8>) {
    let identity = Identity::new("target");
    let target = TcpTransport::bind(&identity, TcpConfig::default());
    let target = target.await.unwrap();
    let mut buffer = Buffer::new(Memory::allocate(LEN).unwrap().public(), Access::ReadOnly);
    let page: Vec<u8> = (0..251).collect();
    let bytes = page.repeat(LEN / page.len() + 1)[..LEN].to_vec();
    buffer.copy_in(0, &bytes).unwrap();
    target.register(&[buffer.region().clone()]).await.unwrap();
    (target, buffer, bytes)
}

/// A client that has been sent the start of a long reply, and takes in no more.
async fn stalled(target: SocketAddr, buffer: &Buffer) -> TcpStream {
    let mut client = TcpStream::connect(target).await.unwrap();
    let request = header(LEN as u64, buffer.addr(), 0x80);
    client.write_all(&request).await.unwrap();
    client.read_exact(&mut [0; 8]).await.unwrap();
    client
}

async fn check_mixed_reads(target: SocketAddr, buffer: &Buffer, bytes: &[u8]) {
    let ranges = [(3, 5 << 20), (0, 9), (77, 16 << 10), (4097, 70_001), (1, 1)];
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for (at, len) in ranges {
        requests.extend(header(len as u64, buffer.addr() + at as u64, 0x80));
        expected.extend([&status(0)[..], &bytes[at..][..len]].concat());
    }
    let mut client = TcpStream::connect(target).await.unwrap();
    client.write_all(&requests).await.unwrap();
    client.shutdown().await.unwrap();
    let mut replies = Vec::new();
    client.read_to_end(&mut replies).await.unwrap();
    assert!(replies == expected);
}

#[tokio::test]
async fn replies_are_whole_and_in_order_with_a_pipe_and_when_stalled_peers_hold_all() {
    let (target, buffer, bytes) = offer().await;
    let address = target.local_addr();
    check_mixed_reads(address, &buffer, &bytes).await;

    let mut holders = Vec::new();
    for _ in 0..20 {
        holders.push(stalled(address, &buffer).await);
    }
    check_mixed_reads(address, &buffer, &bytes).await;

    // What their pipes still held must reach nobody else.
    drop(holders);
    target.unregister(&[buffer.region().clone()]).await.unwrap();
    target.register(&[buffer.region().clone()]).await.unwrap();
    check_mixed_reads(address, &buffer, &bytes).await;
}
