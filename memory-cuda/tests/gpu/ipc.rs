//! Prefill and decode on one host, each with its cache on a GPU.

use std::{io, time::Duration, time::Instant};

use te_testkit::{Process, eventually, role};
use transfer_engine::{Peer, Secret};

use crate::{
    Place::*,
    paged::{Cache, Shape},
    *,
};

const SHAPE: Shape = Shape {
    keys: 40,
    ..Shape::SHORT_PIECES
};
const SECRET: &str = "what both ends know";

async fn engine(secret: &str) -> Engine {
    let mut config = EngineConfig::default();
    (config.protocols, config.timeout) = ("local,tcp".parse().unwrap(), TIMEOUT);
    config.secret = Secret::new(secret).ok();
    Engine::start(config).await.unwrap()
}

role!(decode);
/// Offers memory on a GPU.
#[tokio::main]
async fn decode(args: &[String]) {
    let (engine, len) = (engine(&args[1]).await, args[0].parse().unwrap());
    let _offered = Gpu(1).blank(&engine, len, Access::ReadWrite).await;
    println!("decoding as {}", engine.name());
    io::stdin().lines().count();
}

pub(crate) fn start_decode(wrapper: &str, len: usize, secret: &str) -> (Process, String) {
    let mut process = Process::role_under(wrapper, decode, [&len.to_string(), secret]);
    let name = process
        .wait_for_line("decoding as ")
        .replace("decoding as ", "");
    (process, name)
}

/// Moves the blocks to or from the peer's memory, where they lie end to end. Returns the transport
/// that they took, and how long.
pub(crate) async fn transfer(
    peer: &Peer,
    operation: Operation,
    cache: &mut Cache,
) -> (Protocol, Duration) {
    let addrs = (peer.descriptor().buffers[0].addr..).step_by(cache.shape.len() / cache.shape.keys);
    let blocks = cache.blocks.drain(..).zip(addrs);
    let requests = blocks
        .map(|(block, addr)| Request::new(operation, block, addr))
        .collect();
    let started = Instant::now();
    let outcomes = peer.submit(requests).await;
    let (elapsed, protocol) = (started.elapsed(), outcomes[0].protocol().unwrap());
    for outcome in outcomes {
        outcome.result().unwrap();
        cache.blocks.push(outcome.into_buffers());
    }
    (protocol, elapsed)
}

role!(prefill);
/// Writes a cache to the decode, reads it back, and then floods it if it is told to.
#[tokio::main]
async fn prefill(args: &[String]) {
    log_warnings();
    let engine = engine(&args[1]).await;
    let peer = engine.open(&args[0]).await.unwrap();
    let mut source = Cache::new(&engine, Gpu(0), SHAPE, Some(1)).await;
    let mut target = Cache::new(&engine, Gpu(0), SHAPE, None).await;
    let (written, _) = transfer(&peer, Operation::Write, &mut source).await;
    let (read, _) = transfer(&peer, Operation::Read, &mut target).await;
    target.assert_holds(1);
    println!("moved by {written} and {read}");
    if io::stdin().lines().next().is_some() {
        println!("flooding");
        loop {
            transfer(&peer, Operation::Write, &mut source).await;
        }
    }
}

#[test]
fn a_cache_moves_from_gpu_to_gpu_and_back_through_no_socket() {
    let (_decode, name) = start_decode("", SHAPE.len(), "");
    let mut prefill = Process::role(prefill, [&name, ""]);
    assert_eq!(
        prefill.wait_for_line("moved by"),
        "moved by local and local"
    );
}

#[test]
fn stand_in_handles_go_only_to_the_same_user_or_secret_and_else_the_host_is_used() {
    let refusing = |what| format!("env {}={what}", gpu::REFUSE);
    for (at_prefill, at_decode, secret, reason) in [
        ("unshare --user", "", SECRET, None),
        ("unshare --user", "", "", Some("only within one user")),
        (&*refusing("ipc-export"), "", "", Some("cannot export")),
        ("", &*refusing("ipc-open"), "", Some("cannot map it")),
    ] {
        let (decode, name) = start_decode(at_decode, SHAPE.len(), secret);
        let mut prefill = Process::role_under(at_prefill, prefill, [&name, secret]);
        let (moved, log) = (prefill.wait_for_line("moved by"), prefill.output());
        assert_eq!(
            gpu::maps_memory_of(decode.id(), prefill.id()),
            reason.is_none()
        );
        assert!(!gpu::maps_memory_of(prefill.id(), decode.id()));
        match reason {
            None => assert_eq!(moved, "moved by local and local"),
            Some(reason) => {
                assert_eq!(moved, "moved by local and tcp");
                assert!(
                    log.matches("WARN").count() == 1 && log.contains(reason),
                    "{log}"
                );
            }
        }
    }
}

#[test]
fn stand_in_memory_of_a_peer_that_dies_in_a_copy_is_let_go() {
    let (decode, name) = start_decode("", SHAPE.len(), "");
    let mut dying = Process::role(prefill, [&name, ""]);
    dying.send_line("");
    dying.wait_for_line("flooding");
    assert!(gpu::maps_memory_of(decode.id(), dying.id()));
    dying.kill();
    eventually(TIMEOUT, || !gpu::maps_memory_of(decode.id(), dying.id()));
    Process::role(prefill, [&name, ""]).wait_for_line("moved by local and local");
}
