//! Either end freezes or stops in the middle of a write.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::pair::{Pair, Side, assert_holds, noise};
use crate::{Access, Buffer, Fence, Link, LinkToken, Operation, Request, Span, TransferFuture};

const LEN: usize = 1 << 20;
/// Long enough for whatever was on its way to land.
const WHILE: Duration = Duration::from_millis(100);

/// The fence does not wait for the writer, and nothing lands when that wakes.
pub async fn a_frozen_writer_is_fenced(pair: &Pair) {
    let (mut offered, _link, flood) = flood(pair).await;
    let frozen = pair.freeze(Side::Initiator);
    let canary = fence(pair, &mut offered).await;
    drop(frozen);
    assert!(flood.await[0].result().is_err());
    assert_holds(&offered, &canary);
}

/// What the writer left on its way lands before the fence returns, or never.
pub async fn a_writer_that_has_gone_is_fenced(pair: &Pair) {
    let (mut offered, _link, flood) = flood(pair).await;
    pair.initiator.shutdown().await;
    let canary = fence(pair, &mut offered).await;
    assert!(flood.await[0].result().is_err());
    sleep(WHILE).await;
    assert_holds(&offered, &canary);
}

/// The writer gives up and reuses its buffer. What lands later is still what it had sent.
pub async fn a_frozen_target_lands_no_wrong_byte_when_it_wakes(pair: &Pair) {
    let (offered, _link, flood) = flood(pair).await;
    let frozen = pair.freeze(Side::Target);
    sleep(WHILE).await;
    flood.cancel();
    let mut source = flood.await.remove(0).into_buffer();
    source.copy_in(0, &vec![0xCA; LEN]).unwrap();
    drop(frozen);
    sleep(WHILE).await;
    assert_holds(&offered, &noise(10, LEN));
}

/// The write fails, and the target's memory is its own again.
pub async fn nothing_lands_in_a_target_that_has_stopped(pair: &Pair) {
    let (mut offered, _link, flood) = flood(pair).await;
    pair.target.shutdown().await;
    let canary = vec![0xCA; LEN];
    offered.copy_in(0, &canary).unwrap();
    assert!(flood.await[0].result().is_err());
    assert_holds(&offered, &canary);
}

const TOKEN: LinkToken = LinkToken {
    epoch: 1,
    serial: 1,
};

/// Writes the same bytes over and over, 64 GiB in all, and returns once they have landed once.
async fn flood(pair: &Pair) -> (Buffer, Arc<dyn Link>, TransferFuture) {
    let (offered, bytes) = (
        pair.offered(&vec![0; LEN], Access::ReadWrite).await,
        noise(10, LEN),
    );
    let remote = pair.remote(pair.descriptor()).with_token(TOKEN);
    let link = pair.initiator.open(remote).unwrap();
    let spans = std::iter::repeat_n(Span::new(0, offered.addr(), LEN), 1 << 16);
    let write = Request::with_spans(Operation::Write, pair.local(&bytes).await, spans);
    let flood = link.transfer(vec![write]);
    while offered.to_vec().unwrap() != bytes {
        sleep(Duration::from_millis(1)).await;
    }
    (offered, link, flood)
}

/// Returns what the target has then put in its memory.
async fn fence(pair: &Pair, offered: &mut Buffer) -> Vec<u8> {
    pair.target.fence(Fence::Token(TOKEN)).await.unwrap();
    let canary = vec![0xCA; LEN];
    offered.copy_in(0, &canary).unwrap();
    canary
}
