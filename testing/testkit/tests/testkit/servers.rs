use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use te_testkit::{Etcd, Port, Process, Redis};

fn ping_without_login(redis: &Redis) -> String {
    let mut stream = TcpStream::connect(redis.address()).unwrap();
    stream.write_all(b"PING\r\n").unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

#[test]
fn reserved_ports_differ() {
    let ports: Vec<_> = (0..500).map(|_| Port::reserve()).collect();
    assert_eq!(
        ports.iter().map(Port::number).collect::<HashSet<_>>().len(),
        500
    );
}

#[test]
fn redis_is_empty_after_a_flush_or_a_restart() {
    let mut redis = Redis::start();
    assert_eq!(ping_without_login(&redis), "+PONG");
    for empty in [|redis: &mut Redis| redis.flush(), Redis::restart] {
        redis.cli(&["SET", "key", "value"]);
        assert_eq!(redis.cli(&["DBSIZE"]), "1");
        empty(&mut redis);
        assert_eq!(redis.cli(&["DBSIZE"]), "0");
    }
}

#[test]
fn redis_with_a_login_refuses_others() {
    for user in ["alice", "default"] {
        let redis = Redis::with_login(user, "p@ss w/ord:\"#");
        assert_eq!(redis.cli(&["ACL", "WHOAMI"]), user);
        assert!(ping_without_login(&redis).starts_with("-NOAUTH"));
    }
}

#[test]
fn a_lone_etcd_member_leads() {
    let etcd = Etcd::start();
    assert_eq!(etcd.url(), format!("etcd://{}", etcd.leader()));
}

#[test]
fn etcd_replaces_a_frozen_leader() {
    let mut etcd = Etcd::cluster(3);
    let first = etcd.freeze_leader();
    assert_ne!(etcd.leader(), first);
    etcd.thaw();
    assert!(etcd.endpoints().contains(&etcd.leader()));
}

#[test]
fn a_missing_server_names_its_package() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests
        .arg("a_lone_etcd_member_leads")
        .env("PATH", "/nonexistent");
    let mut tests = Process::spawn(tests);
    tests.wait_for_line("install Debian's package etcd-server");
    assert!(!tests.wait().success());
}
