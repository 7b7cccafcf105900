//! Batches end cleanly, whatever is cancelled, dropped or shut down around them.

use super::pair::{Pair, assert_holds, noise};
use crate::{Access, Buffer, Error, Link, Operation, Request, Span};

const LEN: usize = 1 << 20;

/// A cancel that comes early in a long read.
pub async fn a_cancelled_batch_lets_go_of_its_buffers(pair: &Pair) {
    let bytes = noise(5, LEN);
    let offered = pair.offered(&bytes, Access::ReadOnly).await;
    let link = pair.link();
    assert_reads(pair, &*link, &offered, &bytes).await;

    let future = link.transfer(vec![endless_read(pair, &offered).await]);
    future.cancel();
    let outcome = future.await.remove(0);
    assert!(
        matches!(outcome.result(), Err(Error::Cancelled)),
        "{outcome:?}"
    );

    let mut buffer = outcome.into_buffer();
    let canary = vec![0xCA; LEN];
    buffer.copy_in(0, &canary).unwrap();
    assert_reads(pair, &*link, &offered, &bytes).await;
    assert_holds(&buffer, &canary);
}

/// The batch behind an abandoned one gets its own bytes.
pub async fn a_dropped_future_disturbs_no_other(pair: &Pair) {
    let abandoned = pair.offered(&noise(6, LEN), Access::ReadOnly).await;
    let bytes = noise(7, LEN);
    let wanted = pair.offered(&bytes, Access::ReadOnly).await;
    let link = pair.link();
    assert_reads(pair, &*link, &wanted, &bytes).await;

    let read = Request::read(pair.local(&vec![0; LEN]).await, wanted.addr());
    let first = link.transfer(vec![endless_read(pair, &abandoned).await]);
    let second = link.transfer(vec![read]);
    drop(first);
    assert_holds(&pair.succeeded(second.await)[0], &bytes);
}

/// The link is dropped before it has even connected.
pub async fn a_batch_outlives_its_link(pair: &Pair) {
    let bytes = noise(8, LEN);
    let offered = pair.offered(&bytes, Access::ReadOnly).await;
    let read = Request::read(pair.local(&vec![0; LEN]).await, offered.addr());
    let future = pair.link().transfer(vec![read]);
    assert_holds(&pair.succeeded(future.await)[0], &bytes);
}

/// Shutting down either end ends the requests in flight and those that follow.
pub async fn shutdown_fails_requests(pair: &Pair) {
    let offered = pair.offered(&noise(9, LEN), Access::ReadOnly).await;
    let link = pair.link();
    let (first, second) = (
        endless_read(pair, &offered).await,
        endless_read(pair, &offered).await,
    );

    let future = link.transfer(vec![first]);
    pair.target.shutdown().await;
    assert!(future.await[0].result().is_err());

    pair.initiator.shutdown().await;
    let outcome = link.transfer(vec![second]).await.remove(0);
    assert!(
        matches!(outcome.result(), Err(Error::Closed)),
        "{outcome:?}"
    );
}

/// A read of 64 GiB, which cannot finish before the test interferes.
async fn endless_read(pair: &Pair, offered: &Buffer) -> Request {
    let spans = std::iter::repeat_n(Span::new(0, offered.addr(), LEN), 1 << 16);
    Request::with_spans(Operation::Read, pair.local(&vec![0; LEN]).await, spans)
}

async fn assert_reads(pair: &Pair, link: &dyn Link, offered: &Buffer, bytes: &[u8]) {
    let read = Request::read(pair.local(&vec![0; LEN]).await, offered.addr());
    assert_holds(&pair.succeeded(link.transfer(vec![read]).await)[0], bytes);
}
