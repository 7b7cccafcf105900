//! Long batches and many regions. Soft-RoCE on an emulated CPU gets far smaller numbers than TCP.

use std::{
    slice,
    time::{Duration, Instant},
};

use te_testkit::{assert_pattern, pattern};
use transfer_engine::{Access, Buffer, Engine, Operation, Peer, Protocol, Request};

use super::{Initiator, POOL, Rig};

impl Rig {
    /// The size of a test on this rig's transport.
    pub(crate) fn size(&self, on_tcp: usize, in_the_lab: usize) -> usize {
        match self.protocol {
            Protocol::Tcp => on_tcp,
            _ => in_the_lab,
        }
    }

    /// The far end, in this process.
    pub(crate) async fn far_engine(&self) -> Engine {
        Engine::start(self.far.config()).await.unwrap()
    }
}

impl Initiator {
    /// Moves an equal piece of `buffer` to or from each of `addrs`, in one batch.
    pub(crate) async fn scatter(
        &self,
        peer: &Peer,
        operation: Operation,
        buffer: Buffer,
        addrs: impl ExactSizeIterator<Item = u64>,
    ) -> Buffer {
        let len = buffer.len() / addrs.len();
        let pieces = buffer.into_chunks(len).zip(addrs);
        let requests = pieces.map(|(piece, addr)| Request::new(operation, piece, addr));
        let outcomes = peer.submit(requests.collect()).await;
        let pieces = outcomes.into_iter().map(|outcome| self.landed(outcome));
        let join = |mut whole: Buffer, next| {
            whole.join(next).unwrap();
            whole
        };
        pieces.reduce(join).unwrap()
    }
}

pub(crate) async fn a_batch_longer_than_any_queue_waits_for_room(rig: Rig) {
    const LEN: usize = 24;
    let requests = rig.size(100_000, 4000);
    let (initiator, _target, peer) = rig.connect().await;
    let addrs = (0..requests).map(|index| initiator.addr(POOL.start) + (index * LEN) as u64);
    let mut source = initiator.blank(requests * LEN).await;
    pattern(1, 0, source.bytes_mut().unwrap());
    let sink = initiator.blank(requests * LEN).await;

    (initiator.scatter(&peer, Operation::Write, source, addrs.clone())).await;
    let sink = initiator.scatter(&peer, Operation::Read, sink, addrs).await;
    assert_pattern(1, 0, sink.bytes().unwrap());
}

pub(crate) async fn very_many_regions_are_reached_and_the_last_costs_what_the_first_did(rig: Rig) {
    const LEN: usize = 16;
    let count = rig.size(50_000, 400);
    let (initiator, far) = (rig.initiator().await, rig.far_engine().await);
    let allocate = |_| Buffer::allocate(LEN, Access::ReadWrite).unwrap();
    let offered: Vec<_> = (0..count).map(allocate).collect();
    let regions: Vec<_> = offered.iter().map(|it| it.region().clone()).collect();

    let mut times = Vec::new();
    for region in &regions {
        let started = Instant::now();
        far.register(slice::from_ref(region)).await.unwrap();
        times.push(started.elapsed());
    }
    // Load makes some calls slow; only a cost that grows with the table makes all the late ones so.
    let quickest = |times: &[Duration]| *times.iter().min().unwrap();
    let (early, late) = (quickest(&times[..100]), quickest(&times[count * 3 / 4..]));
    assert!(late < 10 * early, "{early:?} at first, {late:?} at last");
    far.unregister(&regions).await.unwrap();
    far.register(&regions).await.unwrap();

    let peer = initiator.engine.open(far.name()).await.unwrap();
    let mut source = initiator.blank(count * LEN).await;
    pattern(1, 0, source.bytes_mut().unwrap());
    let addrs = offered.iter().map(Buffer::addr);
    (initiator.scatter(&peer, Operation::Write, source, addrs)).await;
    let landed: Vec<_> = offered.iter().map(|it| it.to_vec().unwrap()).collect();
    assert_pattern(1, 0, &landed.concat());
    for region in regions {
        far.unregister(&[region]).await.unwrap();
    }
}
