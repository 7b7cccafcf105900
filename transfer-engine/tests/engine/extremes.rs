//! A transfer over 4 GiB, and nodes that all connect at once.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::fd::{AsRawFd, FromRawFd},
    ptr::{self, NonNull},
    sync::Arc,
};

use futures::future::join_all;
use te_testkit::{assert_pattern, pattern};
use tokio::sync::Barrier;
use transfer_engine::{Access, Buffer, Engine, Memory, Request};

use crate::{common::run, tcp};

const MIB: usize = 1 << 20;
const FOUR_GIB: usize = 4 << 30;

#[tokio::test(flavor = "multi_thread")]
async fn one_span_over_four_gibibytes_arrives() {
    let (initiator, far) = (tcp().initiator().await, tcp().far_engine().await);
    // The source costs no memory where it is untouched.
    let mut source = initiator.blank(FOUR_GIB + MIB).await;
    pattern(1, 0, &mut source.bytes_mut().unwrap()[FOUR_GIB..]);
    let mut sink = Buffer::new(folded_memory(), Access::ReadWrite);
    sink.copy_in(0, &vec![0xff; MIB]).unwrap();
    far.register(&[sink.region().clone()]).await.unwrap();

    let peer = initiator.engine.open(far.name()).await.unwrap();
    initiator.landed(run(&peer, Request::write(source, sink.addr())).await);
    let mut bytes = vec![0; MIB];
    sink.copy_out(FOUR_GIB, &mut bytes).unwrap();
    assert_pattern(1, 0, &bytes);
    sink.copy_out(0, &mut bytes).unwrap();
    assert!(
        bytes == vec![0; MIB],
        "the start was skipped, or the end wrapped round"
    );
}

/// 4 GiB that are the same 16 MiB over and over, and then 1 MiB of its own.
fn folded_memory() -> Memory {
    const FOLD: usize = 16 * MIB;
    let (len, access) = (FOUR_GIB + MIB, libc::PROT_READ | libc::PROT_WRITE);
    let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let shared = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
    // SAFETY: the descriptor is new. The fixed mappings replace only parts of the first one, which
    // is never removed and to which no reference is made.
    unsafe {
        let fold = File::from_raw_fd(libc::memfd_create(c"fold".as_ptr(), libc::MFD_CLOEXEC));
        fold.set_len(FOLD as u64).unwrap();
        let start = libc::mmap(ptr::null_mut(), len, access, private, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        for at in (0..FOUR_GIB).step_by(FOLD).map(|offset| start.add(offset)) {
            assert_eq!(
                libc::mmap(at, FOLD, access, shared, fold.as_raw_fd(), 0),
                at
            );
        }
        Memory::from_raw(NonNull::new(start.cast()).unwrap(), len).unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_nodes_that_connect_at_once_get_one_connection_for_each_direction() {
    const NODES: usize = 8;
    const CALLERS: usize = 2;
    let mut nodes = Vec::new();
    for _ in 0..NODES {
        let mut config = tcp().near.config();
        config.tcp_connections = 1;
        let engine = Engine::start(config).await.unwrap();
        let inbox = engine.allocate(NODES * CALLERS, Access::ReadWrite).await;
        nodes.push((engine, inbox.unwrap()));
    }

    let start = Arc::new(Barrier::new(NODES * (NODES - 1) * CALLERS));
    let mut calls = Vec::new();
    for (from, (engine, _)) in nodes.iter().enumerate() {
        let others = nodes
            .iter()
            .filter(|(other, _)| other.name() != engine.name());
        for (other, inbox) in others {
            for slot in (from * CALLERS..).take(CALLERS) {
                let (engine, name, start) =
                    (engine.clone(), other.name().to_owned(), start.clone());
                let mut mark = engine.allocate(1, Access::Local).await.unwrap();
                mark.copy_in(0, &[1 + slot as u8]).unwrap();
                let write = Request::write(mark, inbox.addr() + slot as u64);
                calls.push(tokio::spawn(async move {
                    start.wait().await;
                    let peer = engine.open(&name).await.unwrap();
                    run(&peer, write).await.result().unwrap();
                    peer
                }));
            }
        }
    }

    let peers: Vec<_> = (join_all(calls).await.into_iter())
        .map(Result::unwrap)
        .collect();
    let connections = established();
    for handles in peers.chunks(CALLERS) {
        assert_eq!(handles[0], handles[1]);
        let port = handles[0].descriptor().tcp_data_port;
        let local = format!("{:08X}:{port:04X}", u32::from_ne_bytes([127, 0, 0, 1]));
        assert_eq!(
            connections.iter().filter(|[it, _]| *it == local).count(),
            NODES - 1
        );
    }
    for (node, (_, inbox)) in nodes.iter().enumerate() {
        let mark = |slot: usize| (1 + slot as u8) * u8::from(slot / CALLERS != node);
        let expected: Vec<_> = (0..NODES * CALLERS).map(mark).collect();
        assert_eq!(inbox.to_vec().unwrap(), expected);
    }
}

/// The local and remote ends of the host's connections, as the kernel spells them.
fn established() -> HashSet<[String; 2]> {
    // The table changes while it is read, so one reading can miss a line.
    let tables = [0; 3].map(|_| fs::read_to_string("/proc/net/tcp").unwrap());
    let ends = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, "01", ..] => Some([local, remote].map(str::to_owned)),
        _ => None,
    };
    tables.concat().lines().filter_map(ends).collect()
}
