//! The command as users run it, between real processes.

mod addresses;
mod admin_port;
mod bench;
mod crowds;
mod disk;
mod doctor;
mod embedded;
mod escaping;
mod eviction;
mod faults;
mod gpus;
mod hit_rate;
mod kvferry;
#[cfg(feature = "rdma")]
mod libibverbs;
mod limits;
mod logs;
mod master;
mod monitoring;
mod mooncake;
mod objects;
mod pool;
mod secret;
mod settings;
mod shutdown;
mod standby;
mod status;
mod store;
mod take_over;
mod tenants;
#[cfg(all(feature = "etcd", feature = "tls"))]
mod tls;
mod users;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::{Resource, getrlimit, setrlimit};

fn allow_many_files() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
}

/// What the node at `peer_port` says of itself.
fn descriptor(peer_port: &str) -> serde_json::Value {
    let (mut stream, mut reply) = (TcpStream::connect(peer_port).unwrap(), Vec::new());
    stream.write_all(b"\x03\0\0\0\0\0\0\0\x01{}").unwrap();
    stream.read_to_end(&mut reply).unwrap();
    serde_json::from_slice(&reply[9..]).unwrap()
}

/// The standard error of a command that must exit with `code`.
fn failure(line: &str, code: i32) -> String {
    let output = kvferry::command(line).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "kvferry {line}\n{stderr}");
    stderr
}
