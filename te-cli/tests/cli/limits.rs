//! Input past a limit, at a master and a node whose memory is capped.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use store_protocol::{
    Call, Exists, Keys, Reason, Reply, Status, ToMaster,
    limits::{MAX_BATCH_KEYS, MAX_FRAME_BYTES, MAX_HELLO_BYTES, MAX_KEY_BYTES},
};
use te_testkit::{Port, Process, status_kib};

use crate::{
    descriptor,
    kvferry::{report, serve},
};

const QUICKLY: Duration = Duration::from_secs(1);
/// Beyond what the process has when it is ready.
const MEMORY: u64 = 128 << 20;

fn serve_capped(line: &str) -> (Process, String) {
    let (process, address) = serve(line);
    let cap = Some(status_kib(process.id(), "VmData") as u64 * 1024 + MEMORY);
    let cap = Rlimit {
        current: cap,
        maximum: cap,
    };
    prlimit(Pid::from_raw(process.id() as i32), Resource::Data, cap).unwrap();
    (process, address)
}

/// All that a port says to `bytes`. It must have hung up within a second.
#[track_caller]
fn answer_to(address: &str, bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(QUICKLY)).unwrap();
    let started = Instant::now();
    let _ = stream.write_all(bytes);
    let _ = stream.read_to_end(&mut answer);
    assert!(started.elapsed() < QUICKLY, "{address} kept the connection");
    answer
}

fn peer_frame(len: u64, body: &[u8]) -> Vec<u8> {
    [&len.to_le_bytes(), body].concat()
}

#[test]
fn absurd_lengths_and_garbage_are_refused_on_every_port_and_others_are_served() {
    let (admin, metadata) = (Port::reserve(), Port::reserve());
    let (_master, master) = serve_capped(&format!(
        "master --rpc_port=0 --metrics_port={} --enable_http_metadata_server \
         --http_metadata_server_port={}",
        admin.number(),
        metadata.number()
    ));
    let (_node, node) = serve_capped(&format!("node --master={master} --capacity=16MiB"));
    let descriptor = descriptor(&node);
    let data = format!("127.0.0.1:{}", descriptor["tcp_data_port"]);
    let (admin, metadata) = (admin.address().to_string(), metadata.address().to_string());
    let _silent =
        [&master, &node, &data, &admin, &metadata].map(|it| TcpStream::connect(it).unwrap());

    for len in [(1 << 20) + 1, u64::MAX] {
        assert!(answer_to(&node, &peer_frame(len, b"\x01")).is_empty());
    }
    assert!(answer_to(&node, &peer_frame(11, b"\x02{\"name\":7}")).is_empty());

    let addr = descriptor["buffers"][0]["addr"].as_u64().unwrap();
    let header =
        |len: u64, addr: u64, opcode: u64| [len, addr, opcode].map(u64::to_le_bytes).concat();
    for opcode in [0x80, 0x81] {
        assert_eq!(
            answer_to(&data, &header(u64::MAX, addr, opcode)),
            b"\x01\0\0\0VTCM"
        );
    }
    let greeting = header(0, u64::from_le_bytes(*b"kvferry\0"), 0x80);
    assert!(
        answer_to(
            &data,
            &[&greeting[..], b"\x11\0{\"incarnation\":\"\"}"].concat()
        )
        .is_empty()
    );

    let (magic, hello) = (b"\x89kvstore", b"\0\0\0\x06\x12\x04\x08\x01\x10\x01");
    for (start, limit) in [(&b""[..], MAX_HELLO_BYTES), (hello, MAX_FRAME_BYTES)] {
        let answer = answer_to(
            &master,
            &[magic, start, &(limit as u32 + 1).to_be_bytes()].concat(),
        );
        assert_eq!(answer == magic, start.is_empty());
    }

    let long_head = format!("GET /metrics HTTP/1.1\r\nX: {}", "x".repeat(1 << 20));
    for port in [&admin, &metadata] {
        assert!(!answer_to(port, long_head.as_bytes()).starts_with(b"HTTP/1.1 200"));
        assert!(answer_to(port, b"\xff\xff\r\n\r\n").starts_with(b"HTTP/1.1 400"));
    }
    let upload = b"PUT /metadata?key=a HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n";
    assert!(answer_to(&metadata, upload).starts_with(b"HTTP/1.1 413"));

    report(&format!("replay --requests=20 --master={master}"));
}

#[tokio::test]
async fn a_batch_or_a_key_past_its_limit_is_refused_and_the_connection_goes_on() {
    let (_master, master) = serve_capped("master --rpc_port=0 --metrics_port=0 --recovery_wait=0");
    let (sender, mut receiver, _) = store_protocol::dial(&master, None, Default::default())
        .await
        .unwrap();
    let mut ask = async |keys: Keys| {
        sender
            .send(&ToMaster::new(1, Call::Exists(Exists { keys })))
            .unwrap();
        let answer = tokio::time::timeout(QUICKLY, receiver.next()).await;
        answer.unwrap().unwrap().reply.unwrap()
    };
    let reply = ask(vec!["k"; MAX_BATCH_KEYS + 1].iter().collect()).await;
    assert!(matches!(reply, Reply::Refusal(it) if it.reason() == Reason::OverLimit));
    let reply = ask([vec![0; MAX_KEY_BYTES + 1], vec![0]].iter().collect()).await;
    let statuses = [Status::InvalidKey, Status::NotFound];
    assert_eq!(reply, Reply::Statuses(statuses.into_iter().collect()));
}

#[test]
fn a_connection_past_the_peer_ports_limit_is_closed_at_once() {
    crate::allow_many_files();
    let (_target, target) = serve_capped("bench --mode=target --threads=1 --buffer_size=1");
    let silent: Vec<_> = (0..4096)
        .map(|_| TcpStream::connect(&target).unwrap())
        .collect();
    assert!(answer_to(&target, b"").is_empty());

    drop(silent);
    let probe = peer_frame(3, b"\x03{}");
    te_testkit::eventually(te_testkit::TIMEOUT, || {
        !answer_to(&target, &probe).is_empty()
    });
}
