//! Peers reach only what is offered, and only while it is.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::pair::{Pair, assert_holds, noise};
use crate::{
    Access, Buffer, Error, Fence, Identity, Link, LinkToken, Operation, Request, Span,
    TransferFuture,
};

/// Bad ranges of every kind among good ones, against a descriptor that overstates the region, so
/// that the target has to refuse.
pub async fn a_bad_range_fails_alone(pair: &Pair) {
    for operation in [Operation::Read, Operation::Write] {
        let offered = pair.offered(&[7; 4096], Access::ReadWrite).await;
        let mut descriptor = pair.descriptor();
        descriptor.buffers.last_mut().unwrap().length += 8;
        let link = pair.initiator.open(pair.remote(descriptor)).unwrap();

        let start = offered.addr();
        let addrs = [
            start,
            8,
            start + 16,
            start + 4088,
            start + 32,
            u64::MAX - 3,
            start + 48,
        ];
        let pieces = pair.local(&[9; 7 * 16]).await.into_chunks(16);
        let mut requests: Vec<_> = pieces
            .zip(addrs)
            .map(|(piece, addr)| Request::new(operation, piece, addr))
            .collect();
        let past_the_buffer = [Span::new(1, start + 64, 16)];
        requests.push(Request::with_spans(
            operation,
            pair.local(&[9; 16]).await,
            past_the_buffer,
        ));

        let mut outcomes = link.transfer(requests).await;
        let last = outcomes.pop().unwrap();
        assert!(
            matches!(last.result(), Err(Error::OutOfBounds { .. })),
            "{last:?}"
        );
        for (index, outcome) in outcomes.iter().enumerate() {
            match index % 2 {
                0 => outcome.result().unwrap(),
                _ => assert!(
                    matches!(outcome.result(), Err(Error::OutOfRange { .. })),
                    "{outcome:?}"
                ),
            }
            let was_read = index % 2 == 0 && operation == Operation::Read;
            assert_holds(outcome.buffer(), &[if was_read { 7 } else { 9 }; 16]);
        }
        let mut expected = [7; 4096];
        if operation == Operation::Write {
            expected[..64].fill(9);
        }
        assert_holds(&offered, &expected);
    }
}

/// Local regions are not published, and a read-only one takes no write even from a peer that
/// believes it may.
pub async fn peers_get_only_the_access_that_was_registered(pair: &Pair) {
    let local_only = pair.offered(b"private", Access::Local).await;
    let read_only = pair.offered(b"to read", Access::ReadOnly).await;
    let mut descriptor = pair.descriptor();
    let [published] = &mut descriptor.buffers[..] else {
        panic!("one buffer should be published: {descriptor:?}");
    };
    assert!(published.read_only && published.addr == read_only.addr());
    published.read_only = false;
    let link = pair.initiator.open(pair.remote(descriptor)).unwrap();

    for (operation, region) in [
        (Operation::Read, &local_only),
        (Operation::Write, &local_only),
        (Operation::Write, &read_only),
    ] {
        let request = Request::new(operation, pair.local(b"_______").await, region.addr());
        let outcome = link.transfer(vec![request]).await.remove(0);
        assert!(
            matches!(outcome.result(), Err(Error::OutOfRange { .. })),
            "{outcome:?}"
        );
        assert_holds(outcome.buffer(), b"_______");
    }
    assert_holds(&local_only, b"private");
    let read = Request::read(pair.local(b"_______").await, read_only.addr());
    assert_holds(
        &pair.succeeded(link.transfer(vec![read]).await)[0],
        b"to read",
    );
}

/// One bad region in a call leaves the others as they were.
pub async fn registration_is_all_or_nothing(pair: &Pair) {
    let old = pair.offered(b"old", Access::ReadWrite).await;
    let new = Buffer::allocate(3, Access::ReadWrite).unwrap();
    let (old, new) = (old.region(), new.region());

    let error = pair
        .target
        .register(&[new.clone(), old.clone()])
        .await
        .unwrap_err();
    assert!(matches!(error, Error::Overlap { .. }), "{error}");
    let error = pair
        .target
        .unregister(&[old.clone(), new.clone()])
        .await
        .unwrap_err();
    assert!(matches!(error, Error::NotRegistered { .. }), "{error}");
    let published: Vec<_> = pair
        .descriptor()
        .buffers
        .iter()
        .map(|buffer| buffer.addr)
        .collect();
    assert_eq!(published, [old.addr()]);
}

/// Unregistering in the middle of a long write.
pub async fn nothing_lands_after_unregistering(pair: &Pair) {
    let mut offered = pair.offered(&vec![0; FLOOD_LEN], Access::ReadWrite).await;
    let link = pair.link();
    let flood = flood(pair, &link, &offered).await;
    pair.target
        .unregister(&[offered.region().clone()])
        .await
        .unwrap();
    assert!(pair.descriptor().buffers.is_empty());

    let error = assert_shut_out(pair, &link, flood, &mut offered).await;
    assert!(matches!(error, Error::OutOfRange { .. }), "{error}");
}

/// Fencing in the middle of a long write, by either kind of fence. Other links go on.
pub async fn nothing_lands_after_a_fence(pair: &Pair) {
    let mut offered = pair.offered(&vec![0; FLOOD_LEN], Access::ReadWrite).await;
    let token = |epoch| LinkToken { epoch, serial: 1 };
    let open = |epoch| {
        let remote = pair.remote(pair.descriptor()).with_token(token(epoch));
        pair.initiator.open(remote).unwrap()
    };
    for (epoch, fence) in [(1, Fence::Token(token(1))), (2, Fence::Below(token(3)))] {
        let link = open(epoch);
        let flood = flood(pair, &link, &offered).await;
        pair.target.fence(fence).await.unwrap();

        let error = assert_shut_out(pair, &link, flood, &mut offered).await;
        assert!(matches!(error.reason(), Error::Fenced { .. }), "{error}");
        let error = write_once(pair, &open(epoch), &offered).await.unwrap_err();
        assert!(matches!(error, Error::Fenced { .. }), "{error}");
    }
    write_once(pair, &open(3), &offered).await.unwrap();
    write_once(pair, &pair.link(), &offered).await.unwrap();
}

/// A descriptor that is right in all but the incarnation, as after a restart on the same ports.
pub async fn another_incarnation_of_the_peer_takes_no_write(pair: &Pair) {
    let offered = pair.offered(b"restarts", Access::ReadWrite).await;
    let mut earlier = pair.descriptor();
    earlier.incarnation = Some(Identity::new("target").incarnation);
    let link = pair.initiator.open(pair.remote(earlier)).unwrap();

    let error = write_once(pair, &link, &offered).await.unwrap_err();
    assert!(matches!(error, Error::Stale { .. }), "{error}");
    assert_holds(&offered, b"restarts");
}

const FLOOD_LEN: usize = 1 << 20;

/// Starts many writes over all of `offered`, on a link that is known to work.
async fn flood(pair: &Pair, link: &Arc<dyn Link>, offered: &Buffer) -> TransferFuture {
    write_once(pair, link, offered).await.unwrap();
    let spans = [Span::new(0, offered.addr(), FLOOD_LEN); 16];
    let source = pair.local(&noise(4, FLOOD_LEN)).await;
    link.transfer(vec![Request::with_spans(Operation::Write, source, spans)])
}

/// Checks that neither `flood` nor a later write reaches `offered`, and returns the latter's error.
async fn assert_shut_out(
    pair: &Pair,
    link: &Arc<dyn Link>,
    flood: TransferFuture,
    offered: &mut Buffer,
) -> Error {
    let canary = vec![0xCA; FLOOD_LEN];
    offered.copy_in(0, &canary).unwrap();
    flood.await;
    let error = write_once(pair, link, offered).await.unwrap_err();
    sleep(Duration::from_millis(50)).await;
    assert_holds(offered, &canary);
    error
}

async fn write_once(pair: &Pair, link: &Arc<dyn Link>, offered: &Buffer) -> Result<Buffer, Error> {
    let write = Request::write(pair.local(b"late").await, offered.addr());
    link.transfer(vec![write]).await.remove(0).into_result()
}
