//! The target, as a client that speaks only Mooncake's frames sees it.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use transport_core::{Access, Buffer, Identity, SegmentDescriptor, Transport};
use transport_tcp::{TcpConfig, TcpTransport};

use crate::{header, status};

async fn offer(len: usize) -> (TcpTransport, Buffer, TcpStream) {
    let target = TcpTransport::bind(&Identity::new("target"), TcpConfig::default())
        .await
        .unwrap();
    let buffer = Buffer::allocate(len, Access::ReadWrite).unwrap();
    target.register(&[buffer.region().clone()]).await.unwrap();
    let client = TcpStream::connect(target.local_addr()).await.unwrap();
    client.set_nodelay(true).unwrap();
    (target, buffer, client)
}

async fn rest_of(mut client: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    client.read_to_end(&mut bytes).await.unwrap();
    bytes
}

#[tokio::test]
async fn both_versions_mix_on_one_connection_however_the_stream_is_cut() {
    for piece in [1, 7, 25, 1000] {
        let (_target, buffer, mut client) = offer(8).await;
        let at = buffer.addr();
        let frames = [
            &header(3, at, 0x01)[..],
            b"abc",
            &header(2, at + 3, 0x81),
            b"de",
            &header(4, at + 1, 0x00),
            &header(2, at, 0x80),
        ];
        for bytes in frames.concat().chunks(piece) {
            client.write_all(bytes).await.unwrap();
            tokio::task::yield_now().await;
        }
        client.shutdown().await.unwrap();
        assert_eq!(
            rest_of(client).await,
            [&status(0)[..], b"bcde", &status(0), b"ab"].concat()
        );
    }
}

#[tokio::test]
async fn a_refusal_ends_the_connection_and_nothing_behind_it_is_served() {
    for (len, offset) in [(0, 0), (9, 0), (1, 8), (u64::MAX, 1)] {
        let (_target, buffer, mut client) = offer(8).await;
        let frames = [
            header(len, buffer.addr() + offset, 0x80),
            header(1, buffer.addr(), 0x81),
            vec![1],
        ];
        client.write_all(&frames.concat()).await.unwrap();
        assert_eq!(rest_of(client).await, status(1));
        assert_eq!(buffer.to_vec().unwrap(), [0; 8]);
    }
}

#[tokio::test]
async fn unregistering_cuts_off_a_writer_that_stalls() {
    let (target, buffer, mut client) = offer(8).await;
    client
        .write_all(&[&header(8, buffer.addr(), 0x81)[..], b"half"].concat())
        .await
        .unwrap();
    while buffer.to_vec().unwrap()[3] == 0 {
        tokio::task::yield_now().await;
    }
    target.unregister(&[buffer.region().clone()]).await.unwrap();

    let _ = client.write_all(b"late").await;
    assert!(!matches!(client.read(&mut [0]).await, Ok(1)));
    assert_eq!(buffer.to_vec().unwrap(), b"half\0\0\0\0");
}

#[tokio::test]
async fn the_bound_address_is_advertised() {
    let (target, ..) = offer(1).await;
    let mut descriptor = SegmentDescriptor::default();
    target.describe(&mut descriptor);
    assert_eq!(descriptor.tcp_data_host, "127.0.0.1");
}
