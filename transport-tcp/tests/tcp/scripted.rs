//! The initiator, against a peer whose every byte the test decides.

use std::{sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use transport_core::{
    Access, Buffer, Error, Identity, Link, Operation, Remote, Request, SegmentDescriptor, Transport,
};
use transport_tcp::{TcpConfig, TcpTransport};

use crate::{header, status};

struct Script {
    _transport: TcpTransport,
    listener: TcpListener,
    link: Arc<dyn Link>,
}

impl Script {
    async fn new(mut descriptor: SegmentDescriptor, timeout: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        descriptor.tcp_data_host = "127.0.0.1".into();
        descriptor.tcp_data_port = listener.local_addr().unwrap().port();
        let mut config = TcpConfig::default();
        (config.timeout, config.connections_per_link) = (timeout, 1);
        let transport = TcpTransport::bind(&Identity::new("initiator"), config)
            .await
            .unwrap();
        Self {
            link: transport.open(Remote::new(descriptor)).unwrap(),
            _transport: transport,
            listener,
        }
    }

    async fn mooncake(version: u32, timeout: Duration) -> Self {
        let mut descriptor = SegmentDescriptor::default();
        descriptor.tcp_proto_version = version;
        Self::new(descriptor, timeout).await
    }

    async fn kvferry() -> Self {
        let mut descriptor = SegmentDescriptor::new(&Identity::new("target"));
        descriptor.tcp_proto_version = 2;
        Self::new(descriptor, LONG_TIMEOUT).await
    }

    /// The next connection, which must start with `expected`.
    async fn accept(&self, expected: &[&[u8]]) -> TcpStream {
        let (mut stream, _) = self.listener.accept().await.unwrap();
        expect(&mut stream, expected).await;
        stream
    }

    /// The next connection, and its greeting.
    async fn greeted(&self) -> (TcpStream, serde_json::Value) {
        let mut stream = self
            .accept(&[&header(0, u64::from_le_bytes(*b"kvferry\0"), 0x80)])
            .await;
        let mut json = vec![0; stream.read_u16_le().await.unwrap().into()];
        stream.read_exact(&mut json).await.unwrap();
        (stream, serde_json::from_slice(&json).unwrap())
    }
}

const LONG_TIMEOUT: Duration = Duration::from_secs(60);

async fn expect(stream: &mut TcpStream, expected: &[&[u8]]) {
    let mut bytes = vec![0; expected.concat().len()];
    stream.read_exact(&mut bytes).await.unwrap();
    assert_eq!(bytes, expected.concat());
}

async fn welcome(stream: &mut TcpStream, connection: u64) {
    let json = format!(r#"{{"answer":"welcome","connection":{connection},"news":1}}"#);
    stream.write_u16_le(json.len() as u16).await.unwrap();
    stream.write_all(json.as_bytes()).await.unwrap();
}

fn request(operation: Operation, bytes: &[u8], addr: u64) -> Request {
    let mut buffer = Buffer::allocate(bytes.len(), Access::Local).unwrap();
    buffer.copy_in(0, bytes).unwrap();
    Request::new(operation, buffer, addr)
}

fn write_then_read() -> Vec<Request> {
    vec![
        request(Operation::Write, b"ab", 100),
        request(Operation::Read, b"..", 200),
    ]
}

#[tokio::test]
async fn a_version_1_write_is_done_only_once_read_back() {
    let script = Script::mooncake(1, LONG_TIMEOUT).await;
    let future = script.link.transfer(write_then_read());
    let mut peer = script
        .accept(&[
            &header(2, 100, 1),
            b"ab",
            &header(1, 100, 0),
            &header(2, 200, 0),
        ])
        .await;
    assert!(!future.is_ready());
    peer.write_all(b"acd").await.unwrap();

    let outcomes = future.await;
    assert!(outcomes.iter().all(|outcome| outcome.result().is_ok()));
    assert_eq!(outcomes[1].buffer().bytes().unwrap(), b"cd");
}

#[tokio::test]
async fn after_a_break_mooncake_gets_the_reads_again_but_no_write() {
    let script = Script::mooncake(2, LONG_TIMEOUT).await;
    let future = script.link.transfer(write_then_read());
    drop(
        script
            .accept(&[&header(2, 100, 0x81), b"ab", &header(2, 200, 0x80)])
            .await,
    );
    let mut peer = script.accept(&[&header(2, 200, 0x80)]).await;
    peer.write_all(&[&status(0)[..], b"cd"].concat())
        .await
        .unwrap();

    let outcomes = future.await;
    assert!(outcomes[0].result().unwrap_err().is_outcome_unknown());
    outcomes[1].result().unwrap();
}

#[tokio::test]
async fn after_a_break_a_write_is_repeated_behind_a_fence() {
    let script = Script::kvferry().await;
    let future = script
        .link
        .transfer(vec![request(Operation::Write, b"ab", 100)]);

    let (mut peer, greeting) = script.greeted().await;
    assert!(greeting["replaces"].is_null());
    welcome(&mut peer, 41).await;
    expect(&mut peer, &[&header(2, 100, 0x81), b"ab"]).await;
    drop(peer);

    let (mut peer, greeting) = script.greeted().await;
    assert_eq!(greeting["replaces"], 41);
    welcome(&mut peer, 42).await;
    expect(&mut peer, &[&header(2, 100, 0x81), b"ab"]).await;
    peer.write_all(&status(0)).await.unwrap();
    future.await[0].result().unwrap();
}

#[tokio::test]
async fn neighbours_in_the_peer_share_a_frame_unless_it_is_mooncake() {
    let requests = || {
        let writes = [(b"ab", 100), (b"cd", 102), (b"ef", 105)];
        let writes = writes.map(|(bytes, addr)| request(Operation::Write, bytes, addr));
        let reads = [107, 109].map(|addr| request(Operation::Read, b"..", addr));
        Vec::from_iter(writes.into_iter().chain(reads))
    };
    let script = Script::kvferry().await;
    let future = script.link.transfer(requests());
    let (mut peer, _) = script.greeted().await;
    welcome(&mut peer, 1).await;
    expect(&mut peer, &[&header(4, 100, 0x81), b"abcd"]).await;
    expect(&mut peer, &[&header(2, 105, 0x81), b"ef"]).await;
    expect(&mut peer, &[&header(4, 107, 0x80)]).await;
    let replies = [&status(0).repeat(3)[..], b"ghij"].concat();
    peer.write_all(&replies).await.unwrap();
    let outcomes = future.await;
    assert!(outcomes.iter().all(|outcome| outcome.result().is_ok()));
    assert_eq!(outcomes[3].buffer().bytes().unwrap(), b"gh");
    assert_eq!(outcomes[4].buffer().bytes().unwrap(), b"ij");

    let script = Script::mooncake(2, LONG_TIMEOUT).await;
    let _future = script.link.transfer(requests());
    let apart = [&header(2, 100, 0x81)[..], b"ab", &header(2, 102, 0x81)];
    script.accept(&apart).await;
}

#[tokio::test]
async fn cancelling_a_shared_frame_leaves_each_of_its_writes_unknown() {
    let script = Script::kvferry().await;
    let writes = [100, 102].map(|addr| request(Operation::Write, b"ab", addr));
    let future = script.link.transfer(writes.into());
    let (mut peer, _) = script.greeted().await;
    welcome(&mut peer, 1).await;
    expect(&mut peer, &[&header(4, 100, 0x81), b"abab"]).await;

    future.cancel();
    for outcome in future.await {
        assert!(outcome.result().unwrap_err().is_outcome_unknown());
    }
}

#[tokio::test]
async fn silence_times_out_and_leaves_a_write_unknown() {
    let script = Script::mooncake(2, Duration::from_millis(500)).await;
    let future = script.link.transfer(write_then_read());
    let _peer = script.accept(&[&header(2, 100, 0x81)]).await;

    let outcomes = future.await;
    let write = outcomes[0].result().unwrap_err();
    assert!(write.is_outcome_unknown() && matches!(write.reason(), Error::TimedOut { .. }));
    assert!(matches!(outcomes[1].result(), Err(Error::TimedOut { .. })));
}

#[tokio::test]
async fn a_read_cancelled_halfway_keeps_its_connection_and_takes_no_more_bytes() {
    let script = Script::mooncake(2, LONG_TIMEOUT).await;
    let cancelled = script
        .link
        .transfer(vec![request(Operation::Read, b"....", 100)]);
    let wanted = script
        .link
        .transfer(vec![request(Operation::Read, b"..", 200)]);
    let mut peer = script
        .accept(&[&header(4, 100, 0x80), &header(2, 200, 0x80)])
        .await;
    peer.write_all(&[&status(0)[..], b"ab"].concat())
        .await
        .unwrap();

    cancelled.cancel();
    let outcome = cancelled.await.remove(0);
    assert!(matches!(outcome.result(), Err(Error::Cancelled)));
    peer.write_all(&[b"cd", &status(0)[..], b"ef"].concat())
        .await
        .unwrap();
    assert_eq!(wanted.await[0].buffer().bytes().unwrap(), b"ef");
    assert!(outcome.buffer().bytes().unwrap().ends_with(b".."));
}

#[tokio::test]
async fn a_garbled_reply_is_an_error() {
    let script = Script::mooncake(2, LONG_TIMEOUT).await;
    let future = script
        .link
        .transfer(vec![request(Operation::Read, b"..", 100)]);
    let mut peer = script.accept(&[&header(2, 100, 0x80)]).await;
    peer.write_all(b"HTTP/1.1 400").await.unwrap();
    assert!(matches!(
        future.await[0].result(),
        Err(Error::PeerMisbehaved { .. })
    ));
}
