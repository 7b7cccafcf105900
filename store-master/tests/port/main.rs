//! The master's port, as callers that are not today's clients see it.

mod release_0_1;

use std::time::Duration;

use prost::Message;
use store_master::{Config, Error, Master};
use store_protocol::limits::MAX_BATCH_KEYS;
use store_protocol::{
    Call, Exists, FromMaster, Hello, Reason, Refusal, Reply, ToMaster, UsageQuery, VERSION,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAGIC: &[u8] = b"\x89kvstore";

async fn start() -> Master {
    Master::start("127.0.0.1:0", Config::default())
        .await
        .unwrap()
}

async fn exchange(stream: &mut TcpStream, frame: &[u8]) -> FromMaster {
    stream.write_u32(frame.len() as u32).await.unwrap();
    stream.write_all(frame).await.unwrap();
    let mut reply = vec![0; stream.read_u32().await.unwrap() as usize];
    stream.read_exact(&mut reply).await.unwrap();
    FromMaster::decode(&reply[..]).unwrap()
}

async fn greet(master: &Master, oldest: u32, newest: u32) -> (TcpStream, FromMaster) {
    let mut stream = TcpStream::connect(master.address()).await.unwrap();
    stream.write_all(MAGIC).await.unwrap();
    stream.read_exact(&mut [0; MAGIC.len()]).await.unwrap();
    let hello = ToMaster::one_way(Call::Hello(Hello {
        oldest,
        newest,
        ..Hello::default()
    }));
    let answer = exchange(&mut stream, &hello.encode_to_vec()).await;
    (stream, answer)
}

fn refusal(message: FromMaster) -> Refusal {
    match message.reply {
        Some(Reply::Refusal(refusal)) => refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[tokio::test]
async fn a_stranger_is_told_what_the_port_is() {
    let master = start().await;
    for opening in [
        &b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"[..],
        b"\x15\0\0\0",
        b"\n",
    ] {
        let mut stream = TcpStream::connect(master.address()).await.unwrap();
        stream.write_all(opening).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer.contains("kvferry store master"), "{answer}");
    }
}

#[tokio::test]
async fn a_caller_of_a_later_release_is_told_to_upgrade_the_master() {
    let (_, answer) = greet(&start().await, VERSION + 1, VERSION + 2).await;
    let refusal = refusal(answer);
    assert_eq!(refusal.reason(), Reason::Incompatible);
    let advice = format!("speaks {}; upgrade kvferry on the master", VERSION + 1);
    assert!(refusal.detail.ends_with(&advice), "{refusal}");
}

#[tokio::test]
async fn an_unknown_call_is_refused_and_its_connection_goes_on() {
    let master = start().await;
    let (mut stream, welcome) = greet(&master, VERSION, VERSION + 1).await;
    assert!(matches!(welcome.reply, Some(Reply::Welcome(_))));

    let unknown_field = b"\xa2\x06\x00";
    let unknown_call = [b"\x08\x07", &unknown_field[..]].concat();
    let answer = exchange(&mut stream, &unknown_call).await;
    assert_eq!(refusal(answer).reason(), Reason::Malformed);

    let mut usage = ToMaster::new(1, Call::Usage(UsageQuery {})).encode_to_vec();
    usage.extend(unknown_field);
    let answer = exchange(&mut stream, &usage).await;
    assert!(matches!(answer.reply, Some(Reply::Usage(_))));
}

#[tokio::test]
async fn an_absurd_or_garbled_frame_ends_only_its_own_connection() {
    let master = start().await;
    let (mut bystander, _) = greet(&master, VERSION, VERSION).await;
    for bytes in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x02\xff\xff"] {
        let (mut stream, _) = greet(&master, VERSION, VERSION).await;
        stream.write_all(bytes).await.unwrap();
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    }
    let usage = ToMaster::new(1, Call::Usage(UsageQuery {}));
    assert_eq!(exchange(&mut bystander, &usage.encode_to_vec()).await.id, 1);
}

#[tokio::test]
async fn calls_that_overflow_the_socket_arrive_whole_and_in_order() {
    let master = start().await;
    let address = master.address().to_string();
    let (sender, mut receiver, _) = store_protocol::dial(&address, None, Default::default())
        .await
        .unwrap();
    let keys: store_protocol::Keys = vec![[b'k'; 200]; MAX_BATCH_KEYS / 8].iter().collect();
    for id in 1..=4 {
        let exists = Call::Exists(Exists { keys: keys.clone() });
        sender.send(&ToMaster::new(id, exists)).unwrap();
    }
    for id in 1..=4 {
        let answer = receiver.next().await.unwrap();
        assert_eq!(answer.id, id);
        assert!(
            matches!(answer.reply, Some(Reply::Statuses(it)) if it.statuses.len() == keys.len())
        );
    }
}

#[tokio::test]
async fn a_taken_port_or_a_bad_setting_is_named_at_the_start() {
    let master = start().await;
    let taken = master.address().to_string();
    let error = Master::start(&taken, Config::default()).await.unwrap_err();
    assert!(error.to_string().contains(&taken), "{error}");

    let mut config = Config::default();
    config.guard = Duration::ZERO;
    let error = Master::start("127.0.0.1:0", config).await.unwrap_err();
    assert!(matches!(
        error,
        Error::Config {
            setting: "guard",
            ..
        }
    ));
}
