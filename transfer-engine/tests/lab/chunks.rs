//! Regions that are larger than a device takes at once. A setting stands in for `max_mr_size`.

use std::{ptr, slice};

use te_testkit::{Redis, assert_pattern, pattern};
use transfer_engine::{Access, Buffer, Engine, Protocol, Request};

use crate::{
    common::{Setup, run},
    rig,
};

const CHUNK: usize = 64 << 10;
const CHUNKS: usize = 8;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_chunk_that_fails_leaves_nothing_and_transfers_cross_the_ends_of_chunks() {
    let redis = Redis::start();
    let rig = rig("rdma", "rdma,tcp", Protocol::Rdma).with_store(&redis.url());
    let (near, far) = (start(&rig.near, 50_000).await, start(&rig.far, CHUNK).await);
    let offered = Buffer::allocate(CHUNKS * CHUNK, Access::ReadWrite).unwrap();
    let regions = slice::from_ref(offered.region());
    let fifth = offered.addr() + 4 * CHUNK as u64;
    let is_published = || {
        let keys = redis.cli(&["keys", "*"]);
        let mut records = keys.lines().map(|key| redis.cli(&["get", key]));
        records.any(|record| record.contains(&offered.addr().to_string()))
    };

    let before = memory_regions();
    protect(fifth, libc::PROT_NONE);
    let error = far.register(regions).await.unwrap_err().to_string();
    assert!(error.contains(&format!("bytes at {fifth:#x}")), "{error}");
    assert_eq!(memory_regions(), before);
    assert!(
        near.open("target")
            .await
            .unwrap()
            .descriptor()
            .buffers
            .is_empty()
    );
    assert!(!is_published());

    protect(fifth, libc::PROT_READ | libc::PROT_WRITE);
    far.register(regions).await.unwrap();
    assert_eq!(memory_regions(), before + CHUNKS);
    assert!(is_published());

    let peer = near.open("target").await.unwrap();
    let (addr, len) = (offered.addr() + 1, offered.len() - 2);
    let mut sink = near.allocate(2 * len, Access::Local).await.unwrap();
    let mut source = sink.split_to(len);
    pattern(1, 0, source.bytes_mut().unwrap());
    run(&peer, Request::write(source, addr))
        .await
        .result()
        .unwrap();
    assert_pattern(1, 0, &offered.to_vec().unwrap()[1..=len]);
    let read = run(&peer, Request::read(sink, addr)).await.into_result();
    assert_pattern(1, 0, read.unwrap().bytes().unwrap());
}

async fn start(setup: &Setup, chunk: usize) -> Engine {
    let mut config = setup.config();
    config.rdma.max_region_bytes = chunk as u64;
    Engine::start(config).await.unwrap()
}

/// The kernel's count of memory regions that are one chunk long.
fn memory_regions() -> usize {
    let mut rdma = std::process::Command::new("rdma");
    let listing = rdma.args(["resource", "show", "mr"]).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    listing.matches(&format!("mrlen {CHUNK} ")).count()
}

fn protect(chunk: u64, access: libc::c_int) {
    // SAFETY: the chunk is part of a buffer that nothing reads or writes while it is closed.
    let status =
        unsafe { libc::mprotect(ptr::without_provenance_mut(chunk as usize), CHUNK, access) };
    assert_eq!(status, 0);
}
