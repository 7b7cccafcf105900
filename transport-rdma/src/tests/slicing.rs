//! Planning and the backlog, with no threads and no clock.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use proptest::{collection::vec, prelude::*};
use tokio_util::task::TaskTracker;
use transport_core::{
    Access, Buffer, BufferDescriptor, DeviceDescriptor, Error, Operation, Protocol, Request,
    SegmentDescriptor, Span, TransferFuture, provider::Batch,
};

use super::MIB;
use crate::{
    RdmaConfig,
    device::sim::Fabric,
    link::Backlog,
    nic_set::{NicSet, PathId},
    plan::{CHAIN_SLICES, Targets, Work},
    registry::Registry,
};

const PIECE: usize = 600;

/// A peer's buffers, each a gap and a length after the last. The key of each is its index.
fn peer_with(layout: &[(u64, u64)]) -> SegmentDescriptor {
    let mut descriptor = SegmentDescriptor::default();
    descriptor.devices = vec![DeviceDescriptor::new("nic".into(), String::new(), 0)];
    let mut end = 0;
    for (&(gap, length), key) in layout.iter().zip(0..) {
        let mut buffer = BufferDescriptor::default();
        (buffer.addr, buffer.length, buffer.rkey) = (end + gap, length, vec![key]);
        end += gap + length;
        descriptor.buffers.insert(0, buffer);
    }
    descriptor
}

fn registry_with(buffer: &Buffer, chunk_bytes: u64) -> Registry {
    let config = crate::RdmaConfig {
        max_region_bytes: chunk_bytes,
        ..Default::default()
    };
    let registry = Registry::new(vec![Fabric::default().add_device("a0", 4096)], &config);
    registry.register(&[buffer.region().clone()]).unwrap();
    registry
}

fn plan(
    registry: &Registry,
    peer: &SegmentDescriptor,
    requests: Vec<Request>,
    now: Instant,
) -> (Work, TransferFuture) {
    let (batch, future) = Batch::new(requests);
    let batch = batch.start(Protocol::Rdma, |_, _, _, _, _, _| {});
    let targets = Arc::new(Targets::new(peer, ["nic"].into_iter()));
    let counted = TaskTracker::default().token();
    let work = registry
        .with_keys(|keys_of| Work::plan(batch, keys_of, |_| NicSet::ALL, targets, counted, now));
    (work, future)
}

/// A backlog with one read of `len` bytes, and `rails` live rails.
fn one_read(len: usize, rails: usize, now: Instant) -> (Backlog, TransferFuture) {
    let buffer = Buffer::allocate(len, Access::Local).unwrap();
    let (registry, peer) = (registry_with(&buffer, 1 << 40), peer_with(&[(0, 1 << 40)]));
    let (work, future) = plan(&registry, &peer, vec![Request::read(buffer, 0)], now);
    let mut backlog = Backlog::new(rails, &RdmaConfig::default(), now);
    (0..rails).for_each(|rail| backlog.report(rail, Some(0), None));
    backlog.push(work);
    (backlog, future)
}

fn take_all(backlog: &mut Backlog, rail: usize) -> usize {
    let (mut chain, mut bytes) = (Vec::new(), 0);
    while backlog.take(rail, NicSet::ALL, &mut chain).is_some() {
        bytes += chain.iter().map(|slice| slice.len).sum::<usize>();
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn slices_cover_each_good_request_once_and_stay_inside_their_keys(
        layout in vec((prop_oneof![4 => Just(0), 1 => 1..20u64], 1..700u64), 1..8),
        requests in vec(vec((0..PIECE / 2, 0..1500u64, 0..PIECE / 2), 1..4), 1..8),
        chunk_bytes in 50..2000u64,
        slice_bytes in 1..400usize,
        max_gather in 1..5usize,
    ) {
        let (peer, now) = (peer_with(&layout), Instant::now());
        let buffer = Buffer::allocate(PIECE * requests.len(), Access::ReadWrite).unwrap();
        let (registry, base) = (registry_with(&buffer, chunk_bytes), buffer.addr());
        let key_at = |buffers: &[BufferDescriptor], addr: u64| {
            let holds = |b: &&BufferDescriptor| (b.addr..b.addr + b.length).contains(&addr);
            buffers.iter().find(holds).map(|buffer| buffer.rkey[0])
        };
        // The model: for each request that the peer offers in full, each byte's two addresses.
        let expected: Vec<Option<Vec<_>>> = (requests.iter().zip((base..).step_by(PIECE)))
            .map(|(spans, piece)| {
                let bytes = spans.iter().flat_map(|&(offset, remote, len)| {
                    (piece + offset as u64..).zip(remote..).take(len)
                });
                bytes.map(|byte| key_at(&peer.buffers, byte.1).map(|_| byte)).collect()
            })
            .collect();

        let batch = buffer.into_chunks(PIECE).zip(&requests).map(|(piece, spans)| {
            let spans = spans.iter().map(|&(offset, remote, len)| Span::new(offset, remote, len));
            Request::with_spans(Operation::Write, piece, spans)
        });
        let (work, future) = plan(&registry, &peer, batch.collect(), now);
        let mut backlog = Backlog::new(1, &RdmaConfig { slice_bytes, ..Default::default() }, now);
        backlog.report(0, Some(0), None);
        backlog.push(work);

        let (mut chain, mut moved) = (Vec::new(), vec![Vec::new(); requests.len()]);
        let mut encoded = Vec::new();
        let chunks = registry.buffers();
        while let Some((job, _)) = backlog.take(0, NicSet::ALL, &mut chain) {
            prop_assert!((1..=CHAIN_SLICES).contains(&chain.len()));
            job.encode(&chain, PathId { local: 0, remote: 0 }, slice_bytes, max_gather, &mut encoded);
            for ranges in encoded.chunk_by(|_, next| next.continues) {
                let len = ranges.iter().map(|range| range.len as usize).sum();
                prop_assert!((1..=slice_bytes).contains(&len) && ranges.len() <= max_gather);
                // A NIC knows only the first range's remote address and key.
                let mut remotes = ranges[0].remote_addr..;
                for range in ranges {
                    let locals = (range.local_addr..).take(range.len as usize);
                    for (local, remote) in locals.zip(&mut remotes) {
                        prop_assert_eq!(key_at(&chunks, local), Some(range.local_key));
                        prop_assert_eq!(key_at(&peer.buffers, remote), Some(ranges[0].remote_key));
                        moved[(local - base) as usize / PIECE].push((local, remote));
                    }
                }
            }
            chain.iter().for_each(|slice| job.batch.landed(slice.request, slice.len));
        }
        drop(backlog);
        for ((outcome, expected), moved) in future.wait().iter().zip(expected).zip(moved) {
            match expected {
                Some(_) => prop_assert!(outcome.result().is_ok()),
                None => prop_assert!(
                    matches!(outcome.result(), Err(Error::OutOfRange { .. })),
                    "{outcome:?}"
                ),
            }
            prop_assert_eq!(moved, expected.unwrap_or_default());
        }
    }
}

#[test]
fn the_first_rail_to_ask_leaves_the_others_their_share() {
    let (mut backlog, _future) = one_read(2 * MIB, 4, Instant::now());
    let shares = [0, 1, 2, 3].map(|rail| take_all(&mut backlog, rail));
    assert_eq!(shares, [MIB / 2; 4]);
}

#[test]
fn a_request_over_four_gibibytes_goes_a_window_at_a_time() {
    let (len, window) = (5 << 30, RdmaConfig::default().window_bytes);
    let (mut backlog, _future) = one_read(len, 1, Instant::now());
    for _ in 0..len / window {
        assert_eq!(take_all(&mut backlog, 0), window);
        backlog.report(0, Some(0), None);
    }
    assert_eq!(take_all(&mut backlog, 0), 0);
}

#[test]
fn only_rails_that_were_turned_away_are_called_and_only_once() {
    let (mut backlog, _future) = one_read(8 * MIB, 3, Instant::now());
    take_all(&mut backlog, 0);
    take_all(&mut backlog, 2);
    assert_eq!(BTreeSet::from_iter(backlog.call_rails()), [0, 2].into());
    assert_eq!(backlog.call_rails().count(), 0);
}

#[test]
fn the_deadline_runs_from_the_last_progress() {
    let (start, timeout) = (Instant::now(), Duration::from_secs(10));
    let (mut backlog, future) = one_read(MIB, 1, start);
    backlog.report(0, Some(0), Some(start + timeout / 2));
    backlog.expire("peer", timeout, start + timeout);
    assert!(!future.is_ready());
    backlog.expire("peer", timeout, start + timeout / 2 + timeout);
    assert!(
        !future.is_ready(),
        "the batch must not end under the link's lock"
    );
    drop(backlog.take_finished());
    let outcome = future.wait().remove(0);
    assert!(matches!(outcome.result(), Err(Error::TimedOut { .. })));
}
