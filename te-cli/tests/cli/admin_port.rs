//! The master's admin port under clients that are silent, slow or garbled.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use te_testkit::{Port, Process, TIMEOUT, eventually};

use crate::{kvferry::serve, master::ask};

fn master() -> (Process, Port) {
    let admin = Port::reserve();
    let (master, _) = serve(&format!("master -port=0 -metrics_port={}", admin.number()));
    (master, admin)
}

/// What the port says before it closes the connection, which it must.
fn last_words(mut stream: &TcpStream, within: Duration) -> String {
    stream.set_read_timeout(Some(within)).unwrap();
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    String::from_utf8(answer).unwrap()
}

#[test]
fn a_garbled_or_oversized_request_is_refused_at_once() {
    let (_master, admin) = master();
    let endless_head = format!("GET /health HTTP/1.1\r\nX: {}", "x".repeat(64 << 10));
    let absurd_body = "POST /health HTTP/1.1\r\nContent-Length: 999999999999999\r\n\r\n";
    for (request, status) in [
        ("\u{1}\u{2}\r\n\r\n", 400),
        (&endless_head, 431),
        (absurd_body, 405),
        ("POST /api/v1/remove_all?force=maybe HTTP/1.1\r\n\r\n", 400),
        ("GET /service_discovery HTTP/1.1\r\nHost: a/b\r\n\r\n", 400),
    ] {
        let mut stream = TcpStream::connect(admin.address()).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        let answer = last_words(&stream, Duration::from_secs(4));
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{answer}"
        );
    }
    assert_eq!(ask(&admin, "GET /role").1, "leader");
}

#[test]
fn silent_and_slow_connections_are_closed_and_lock_nobody_out() {
    let (_master, admin) = master();
    crate::allow_many_files();
    let connect = || TcpStream::connect(admin.address()).unwrap();
    let silent: Vec<_> = (0..1100).map(|_| connect()).collect();
    let asked = Instant::now();
    assert_eq!(ask(&admin, "GET /role").1, "leader");
    assert_eq!(last_words(&silent[0], TIMEOUT), "");
    assert!(
        asked.elapsed() < Duration::from_secs(4),
        "room came only by a timeout"
    );

    let mut slow = connect();
    slow.write_all(b"GET /").unwrap();
    eventually(Duration::from_secs(30), || slow.write_all(b"a").is_err());
    assert_eq!(last_words(&silent[1099], Duration::from_secs(1)), "");
}
