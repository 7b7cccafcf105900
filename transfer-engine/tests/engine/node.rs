//! Starting and stopping a node, its ports and its notifies.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use futures::FutureExt;
use te_testkit::{TIMEOUT, eventually};
use transfer_engine::{Access, Buffer, Engine, Error, Protocol, TransferError};

use crate::{
    common::{UNTOUCHED, assert_matches, capture_logs, logged},
    tcp,
};

#[tokio::test(flavor = "multi_thread")]
async fn auto_falls_back_to_tcp_and_logs_why() {
    capture_logs();
    let mut rig = tcp();
    (rig.near.protocols, rig.far.protocols) = ("auto".into(), "auto".into());
    let (initiator, _target, peer) = rig.connect().await;
    initiator.assert_reads(&peer, UNTOUCHED, 1..2).await;

    assert_eq!(
        initiator.engine.protocols(),
        [Protocol::Local, Protocol::Tcp]
    );
    let log = logged(initiator.engine.name());
    assert!(
        log.contains("using tcp, since rdma is not available: this "),
        "{log}"
    );
}

#[tokio::test]
async fn rdma_alone_is_refused_where_there_is_none() {
    let mut setup = tcp().near;
    setup.protocols = "rdma".into();
    assert_matches!(
        Engine::start(setup.config()).await,
        Err(Error::Transfer(TransferError::Unsupported {
            protocol: Protocol::Rdma,
            ..
        }))
    );
}

#[tokio::test]
async fn listeners_bind_only_the_advertised_address() {
    let engine = start().await;
    let own = engine.open(engine.name()).await.unwrap().descriptor();
    assert_eq!(own.tcp_data_host, "127.0.0.1");
    for port in [engine.address().port(), own.tcp_data_port] {
        assert!(TcpListener::bind(("127.0.0.1", port)).is_err());
        // A listener on the wildcard would have this address too.
        TcpListener::bind(("127.0.0.2", port)).unwrap();
    }
}

#[tokio::test]
async fn notifies_arrive_in_order_and_unchanged() {
    let (sender, receiver) = (start().await, start().await);
    let peer = sender.open(receiver.name()).await.unwrap();
    peer.probe().await.unwrap();
    let messages = ["", "\"quoted\"\r\n\0 \u{e9}", &"x".repeat(1_000_000)];
    for message in messages {
        peer.notify("request", message).await.unwrap();
    }
    let too_long = peer.notify("request", &"x".repeat(1 << 20)).await;
    assert_matches!(too_long, Err(Error::Transfer(TransferError::Limit { .. })));

    let mut notifies = vec![receiver.next_notify().await.unwrap()];
    notifies.extend(receiver.take_notifies());
    assert!(notifies.iter().all(|notify| notify.name == "request"));
    assert!(
        notifies
            .iter()
            .map(|notify| notify.message.as_str())
            .eq(messages)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_frames_on_the_peer_port_get_no_reply_and_disturb_nobody() {
    let engine = start().await;
    let connect = || TcpStream::connect(engine.address().to_string()).unwrap();
    let frame = |body: &[u8]| [&(body.len() as u64).to_le_bytes(), body].concat();
    let _silent = connect();
    for bad in [
        u64::MAX.to_le_bytes().to_vec(),
        frame(b""),
        frame(b"\x09{}"),
        frame(b"\x01{"),
        frame(b"\x02{\"name\":{}}"),
        frame(&[&[0][..], &[b'['; 10_000], &[b']'; 10_000]].concat()),
    ] {
        let mut stream = connect();
        stream.write_all(&bad).unwrap();
        assert_matches!(stream.read(&mut [0]), Ok(0) | Err(_));
    }
    engine
        .open(engine.name())
        .await
        .unwrap()
        .probe()
        .await
        .unwrap();
    assert_eq!(engine.take_notifies(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abandoned_registration_can_be_withdrawn() {
    let engine = start().await;
    for _ in 0..1000 {
        let regions = [Buffer::allocate(1, Access::ReadWrite)
            .unwrap()
            .region()
            .clone()];
        engine.register(&regions).now_or_never();
        engine.unregister(&regions).await.unwrap();
    }
    let own = engine.open(engine.name()).await.unwrap();
    assert_eq!(own.descriptor().buffers, []);
}

#[tokio::test]
async fn an_engine_that_has_shut_down_refuses_everything() {
    let (engine, other) = (start().await, start().await);
    let (waited, ()) = tokio::join!(engine.next_notify(), engine.shutdown());
    for result in [
        waited.map(drop),
        engine.allocate(1, Access::ReadWrite).await.map(drop),
        engine.open(other.name()).await.map(drop),
    ] {
        assert_matches!(result, Err(Error::Transfer(TransferError::Closed)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_an_engine_closes_its_ports_though_a_handle_is_left() {
    let engine = start().await;
    let own = engine.open(engine.name()).await.unwrap();
    drop(engine);
    for port in [own.address().port(), own.descriptor().tcp_data_port] {
        eventually(TIMEOUT, || TcpListener::bind(("127.0.0.1", port)).is_ok());
    }
}

async fn start() -> Engine {
    Engine::start(tcp().near.config()).await.unwrap()
}
