//! Bytes go where they were sent.

use std::{thread, time::Duration};

use super::pair::{Pair, assert_holds, noise};
use crate::{Access, Operation, Request, Span};

/// Sizes on both sides of the usual slice and frame lengths, at an odd address.
pub async fn what_is_written_has_landed_and_reads_back(pair: &Pair) {
    const GUARD: usize = 33;
    for len in [1, 63, 4096, 65_535, 65_537, 300_000, (3 << 20) + 1] {
        let mut expected = vec![0xAA; len + 2 * GUARD];
        let offered = pair.offered(&expected, Access::ReadWrite).await;
        let (link, addr) = (pair.link(), offered.addr() + GUARD as u64);
        let bytes = noise(len as u64, len);

        let write = Request::write(pair.local(&bytes).await, addr);
        pair.succeeded(link.transfer(vec![write]).await);
        expected[GUARD..][..len].copy_from_slice(&bytes);
        assert_holds(&offered, &expected);

        let mut front = pair.local(&vec![0; len + GUARD]).await;
        let read = Request::read(front.split_to(len), addr);
        assert_holds(&pair.succeeded(link.transfer(vec![read]).await)[0], &bytes);
        assert_holds(&front, &[0; GUARD]);
    }
}

/// Only the spans, or the pages, move, in either direction.
pub async fn spans_scatter_and_gather(pair: &Pair) {
    let offered = pair.offered(b"0123456789", Access::ReadWrite).await;
    let at = |offset, remote, len| Span::new(offset, offered.addr() + remote, len);
    let spans = [at(0, 7, 3), at(3, 0, 0), at(4, 1, 2)];
    let link = pair.link();

    let read = Request::with_spans(Operation::Read, pair.local(b"........").await, spans);
    assert_holds(
        &pair.succeeded(link.transfer(vec![read]).await)[0],
        b"789.12..",
    );

    let write = Request::with_spans(Operation::Write, pair.local(b"abcdefgh").await, spans);
    pair.succeeded(link.transfer(vec![write]).await);
    assert_holds(&offered, b"0ef3456abc");

    let local = pair.local(b"........").await;
    let read = Request::paged(
        Operation::Read,
        local,
        offered.addr(),
        2,
        &[3, 0, 1],
        &[0, 3, 4],
    );
    assert_holds(
        &pair.succeeded(link.transfer(vec![read]).await)[0],
        b"6abc..0e",
    );
}

/// Buffers of several regions, some of them empty, which a read cuts at other places than the write.
pub async fn the_buffers_of_an_object_are_one_request(pair: &Pair) {
    const LEN: usize = (2 << 20) + 5;
    let bytes = noise(11, LEN);
    let offered = pair.offered(&vec![0; LEN], Access::ReadWrite).await;
    let in_pieces = async |bytes: &[u8], piece_len| {
        let mut pieces = Vec::new();
        for layer in bytes.chunks(LEN / 3) {
            let mut layer = pair.local(layer).await;
            pieces.push(layer.split_to(0));
            pieces.extend(layer.into_chunks(piece_len));
        }
        pieces
    };
    let link = pair.link();
    let write = Request::write(in_pieces(&bytes, 1008).await, offered.addr());
    link.transfer(vec![write]).await[0].result().unwrap();
    assert_holds(&offered, &bytes);

    let halves = [(LEN / 2, LEN - LEN / 2), (0, LEN / 2)];
    let spans = halves.map(|(at, len)| Span::new(at, offered.addr() + at as u64, len));
    let targets = in_pieces(&vec![0; LEN], 70_001).await;
    let read = Request::with_spans(Operation::Read, targets, spans);
    let outcome = link.transfer(vec![read]).await.remove(0);
    outcome.result().unwrap();
    let pieces = outcome.into_buffers().into_iter();
    assert!(pieces.flat_map(|it| it.to_vec().unwrap()).eq(bytes));
}

/// A batch of reads and writes that is longer than any queue.
pub async fn outcomes_keep_the_order_of_requests(pair: &Pair) {
    const PIECE: usize = 200;
    let (ours, theirs) = (noise(1, 5000 * PIECE), noise(2, 5000 * PIECE));
    let offered = pair.offered(&theirs, Access::ReadWrite).await;
    let operation = |index| [Operation::Read, Operation::Write][usize::from(index % 3 == 0)];
    let pieces = pair.local(&ours).await.into_chunks(PIECE).enumerate();
    let requests = pieces.map(|(index, piece)| {
        Request::new(
            operation(index),
            piece,
            offered.addr() + (index * PIECE) as u64,
        )
    });

    let buffers = pair.succeeded(pair.link().transfer(requests.collect()).await);
    assert_eq!(buffers.len(), 5000);
    for (index, (local, remote)) in buffers.iter().zip(offered.into_chunks(PIECE)).enumerate() {
        let source = match operation(index) {
            Operation::Read => &theirs,
            Operation::Write => &ours,
        };
        assert_holds(local, &source[index * PIECE..][..PIECE]);
        assert_holds(&remote, &source[index * PIECE..][..PIECE]);
    }
}

/// An empty batch, and a request of no bytes at an address that nobody offers.
pub async fn empty_work_succeeds(pair: &Pair) {
    let link = pair.link();
    assert!(link.transfer(Vec::new()).await.is_empty());
    let nothing = pair.local(b"x").await.split_to(0);
    link.transfer(vec![Request::write(nothing, 8)]).await[0]
        .result()
        .unwrap();
}

/// Submitting, `is_ready` and waiting all work on plain threads.
pub async fn threads_share_a_link_and_wait_without_a_runtime(pair: &Pair) {
    const PIECE: usize = 10_000;
    let bytes = noise(3, 4 * PIECE);
    let offered = pair.offered(&bytes, Access::ReadOnly).await;
    let pieces = pair.local(&[0; 4 * PIECE]).await.into_chunks(PIECE);
    let link = pair.link();
    thread::scope(|scope| {
        for (index, (mut piece, expected)) in pieces.zip(bytes.chunks(PIECE)).enumerate() {
            let (link, addr) = (&link, offered.addr() + (index * PIECE) as u64);
            scope.spawn(move || {
                for round in 0..20 {
                    piece.copy_in(0, &[0; PIECE]).unwrap();
                    let future = link.transfer(vec![Request::read(piece, addr)]);
                    if round % 2 == 0 {
                        assert!(future.wait_ready(Duration::from_secs(60)) && future.is_ready());
                    }
                    piece = pair.succeeded(future.wait()).remove(0);
                    assert_holds(&piece, expected);
                }
            });
        }
    });
}
