//! What the target does with strangers, and with peers that stop halfway.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time,
};
use transport_core::{
    Access, Buffer, Error, Identity, Remote, Request, SegmentDescriptor, Transport,
};
use transport_tcp::{Secret, TcpConfig, TcpTransport};

use crate::{header, status};

const PROMPT: &[u8] = b"a prompt";

async fn bind(identity: &Identity, letter: Option<&str>) -> TcpTransport {
    let mut config = TcpConfig::default();
    config.secret = letter.map(|letter| Secret::new(&letter.repeat(16)).unwrap());
    TcpTransport::bind(identity, config).await.unwrap()
}

async fn offer(letter: Option<&str>) -> (TcpTransport, Buffer, Remote) {
    let identity = Identity::new("target");
    let target = bind(&identity, letter).await;
    let mut buffer = Buffer::allocate(PROMPT.len(), Access::ReadWrite).unwrap();
    buffer.copy_in(0, PROMPT).unwrap();
    target.register(&[buffer.region().clone()]).await.unwrap();
    let mut descriptor = SegmentDescriptor::new(&identity);
    target.describe(&mut descriptor);
    (target, buffer, Remote::new(descriptor))
}

async fn answer_to(target: &TcpTransport, bytes: &[u8]) -> Vec<u8> {
    let mut client = TcpStream::connect(target.local_addr()).await.unwrap();
    client.write_all(bytes).await.unwrap();
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn only_an_initiator_with_the_same_secret_moves_bytes() {
    for (targets, initiators, refusal) in [
        (Some("a"), Some("a"), None),
        (Some("a"), Some("b"), Some("different cluster secrets")),
        (Some("a"), None, Some("the caller has none")),
        (None, Some("a"), Some("the listener has none")),
    ] {
        let (_target, offered, remote) = offer(targets).await;
        let initiator = bind(&Identity::new("initiator"), initiators).await;
        let (link, mut outcomes) = (initiator.open(remote).unwrap(), Vec::new());
        for make in [Request::read, Request::write] {
            let blank = Buffer::allocate(PROMPT.len(), Access::Local).unwrap();
            outcomes.extend(link.transfer(vec![make(blank, offered.addr())]).await);
        }
        for outcome in &outcomes {
            match (outcome.result(), refusal) {
                (Ok(_), None) => {}
                (Err(Error::Denied { reason, .. }), Some(words)) if reason.contains(words) => {}
                unexpected => panic!("{unexpected:?}"),
            }
        }
        let read = outcomes.into_iter().next().unwrap().into_buffer();
        assert_eq!(read.to_vec().unwrap() == PROMPT, refusal.is_none());
        assert_eq!(offered.to_vec().unwrap() == PROMPT, refusal.is_some());
    }
}

#[tokio::test]
async fn mooncakes_frames_read_and_write_nothing_behind_a_secret() {
    let (target, offered, _) = offer(Some("a")).await;
    for (opcode, refusal) in [
        (0x80, &status(1)[..]),
        (0x81, &status(1)),
        (0, &[]),
        (1, &[]),
    ] {
        let frame = [&header(8, offered.addr(), opcode)[..], b"stranger"].concat();
        assert_eq!(answer_to(&target, &frame).await, refusal);
    }
    assert_eq!(offered.to_vec().unwrap(), PROMPT);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_stops_halfway_is_closed_but_an_idle_one_stays() {
    let (guarded, _, _) = offer(Some("a")).await;
    let (open, offered, _) = offer(None).await;
    let write = [&header(8, offered.addr(), 0x81)[..], PROMPT].concat();
    let mut idle = TcpStream::connect(open.local_addr()).await.unwrap();
    for (target, start) in [
        (&guarded, &[][..]),
        (&guarded, &te_net::auth::OPENING),
        (&open, &write[..5]),
        (&open, &write[..28]),
    ] {
        assert!(answer_to(target, start).await.is_empty());
    }

    time::sleep(Duration::from_secs(3600)).await;
    // The paused clock would leap while the socket's bytes are on their way.
    time::resume();
    idle.write_all(&write).await.unwrap();
    assert_eq!(idle.read_u64().await.unwrap().to_be_bytes(), status(0));
}
