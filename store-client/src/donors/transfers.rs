//! Moving objects between their buffers and their placements, in one batch for each donor.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, ready};
use futures::stream::FuturesUnordered;
use store_protocol::{Extent, Id};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use transport_core::{Error, Operation, Outcome, Protocol, Request, Result, Span, TransferFuture};

use super::routes::Route;
use crate::Buffers;
use crate::core::{Seal, Transfer};

/// Transfers that are being gathered.
pub(crate) struct TransferPlan<'a> {
    operation: Operation,
    routes: &'a [Arc<Route>],
    /// For each route, the positions of the keys and a request for each.
    batches: Vec<(Vec<usize>, Vec<Request>)>,
    token: Option<Id>,
}

/// Transfers in flight, with one future for each donor. Dropping them cancels them.
pub(crate) type Transfers = FuturesUnordered<BoxFuture<'static, DonorResults>>;

/// The finished transfers with one donor.
pub(crate) struct DonorResults {
    /// The position of its route.
    pub(crate) site: u32,
    keys: Vec<usize>,
    /// If they were given up, the error is the reason.
    outcomes: Result<(Vec<Outcome>, Option<Error>), Unsubmitted>,
}

/// Requests that were never submitted, and why.
type Unsubmitted = (Error, Vec<Request>);

impl<'a> TransferPlan<'a> {
    pub(crate) fn new(operation: Operation, routes: &'a [Arc<Route>]) -> Self {
        Self {
            operation,
            routes,
            batches: routes.iter().map(|_| Default::default()).collect(),
            token: None,
        }
    }

    /// Adds the whole value and the front of `buffers`, which must be as long.
    pub(crate) fn add(&mut self, transfer: Transfer<'_>, buffers: Buffers) {
        let (extents, len) = (&transfer.placement.extents, transfer.object.len as usize);
        let spans = spans(extents, 0, 0, len);
        self.push(
            transfer,
            Request::with_spans(self.operation, buffers, spans),
        );
    }

    /// Adds a write of the whole value from `source`, which its other copies are written from too.
    pub(crate) fn add_shared(&mut self, transfer: Transfer<'_>, source: &Arc<Buffers>) {
        let (extents, len) = (&transfer.placement.extents, transfer.object.len as usize);
        self.push(
            transfer,
            Request::write_shared(source, spans(extents, 0, 0, len)),
        );
    }

    /// Adds the write of a seal from `source`. It belongs to no key, and counts as the first one's.
    pub(crate) fn add_seal(&mut self, seal: Seal, source: &Arc<Buffers>) {
        let (keys, requests) = &mut self.batches[seal.site];
        keys.push(0);
        requests.push(Request::write_shared(source, [Span::new(0, seal.addr, 1)]));
        self.token = Some(seal.token);
    }

    /// Adds each buffer whole, paired with the bytes of the value from its offset on. Those must
    /// be there.
    pub(crate) fn add_ranges(
        &mut self,
        transfer: Transfer<'_>,
        buffers: Buffers,
        offsets: &[usize],
    ) {
        let (extents, mut all, mut start) = (&transfer.placement.extents, Vec::new(), 0);
        for (buffer, &offset) in buffers.iter().zip(offsets) {
            all.extend(spans(extents, start, offset, buffer.len()));
            start += buffer.len();
        }
        self.push(transfer, Request::with_spans(self.operation, buffers, all));
    }

    fn push(&mut self, transfer: Transfer<'_>, request: Request) {
        let (keys, requests) = &mut self.batches[transfer.placement.site as usize];
        keys.push(transfer.key);
        requests.push(request);
        self.token = transfer.token;
    }

    /// Starts the transfers. Those with a donor that is silent for `stall_timeout` are given up.
    pub(crate) fn submit(self, runtime: &Handle, stall_timeout: Duration) -> Transfers {
        let batches = (0..).zip(self.routes).zip(self.batches);
        let batches = batches.filter(|(_, (keys, _))| !keys.is_empty());
        let batches = batches.map(
            |((site, route), (keys, requests))| -> BoxFuture<'static, _> {
                let submitted = submit(runtime, route, self.token, requests, stall_timeout);
                let route = route.clone();
                Box::pin(async move {
                    let outcomes = match submitted.await {
                        Ok(transfer) => Ok(watch(transfer, &route, stall_timeout).await),
                        Err(unsubmitted) => Err(unsubmitted),
                    };
                    DonorResults {
                        site,
                        keys,
                        outcomes,
                    }
                })
            },
        );
        batches.collect()
    }
}

impl DonorResults {
    /// Gives `handle` the position of each key, its buffers and its result.
    pub(crate) fn for_each(self, mut handle: impl FnMut(usize, Buffers, Result<Protocol>)) {
        let keys = self.keys.into_iter();
        match self.outcomes {
            Ok((outcomes, stall)) => keys.zip(outcomes).for_each(|(key, outcome)| {
                let result = result_of(&outcome, stall.as_ref());
                handle(key, outcome.into_buffers(), result);
            }),
            Err((error, requests)) => {
                let mut buffers = requests.into_iter().map(Request::into_buffers);
                keys.for_each(|key| {
                    handle(key, buffers.next().unwrap_or_default(), Err(error.clone()))
                });
            }
        }
    }
}

/// Waits for `transfer`, and cancels it if its donor falls silent, which the error then says.
async fn watch(
    mut transfer: TransferFuture,
    route: &Route,
    stall_timeout: Duration,
) -> (Vec<Outcome>, Option<Error>) {
    tokio::select! {
        biased;
        outcomes = &mut transfer => (outcomes, None),
        stall = route.silence(stall_timeout) => {
            transfer.cancel();
            (transfer.await, Some(stall))
        }
    }
}

fn result_of(outcome: &Outcome, stall: Option<&Error>) -> Result<Protocol> {
    outcome
        .result()
        .map_err(|error| match (stall, error.reason()) {
            (Some(stall), Error::Cancelled) => stall.clone(),
            _ => error.clone(),
        })?;
    let nothing_moved = || Error::Invalid("the master placed an object of no bytes".into());
    outcome.protocol().ok_or_else(nothing_moved)
}

/// Submits at once, but for the first contact with a donor. That is made in a task, so that it holds
/// up no other donor.
fn submit(
    runtime: &Handle,
    route: &Arc<Route>,
    token: Option<Id>,
    requests: Vec<Request>,
    stall_timeout: Duration,
) -> impl Future<Output = Result<TransferFuture, Unsubmitted>> + use<> {
    if let Some(peer) = route.peer(token) {
        return ready(Ok(peer.submit(requests))).left_future();
    }
    let route = route.clone();
    let task = AbortOnDropHandle::new(runtime.spawn(async move {
        match route.open(token, stall_timeout).await {
            Ok(peer) => Ok(peer.submit(requests)),
            Err(error) => Err((error, requests)),
        }
    }));
    async { task.await.unwrap_or(Err((Error::Closed, Vec::new()))) }.right_future()
}

/// Pairs `len` bytes of the buffers from `start` on with those of the object from `offset` on.
fn spans(
    extents: &[Extent],
    start: usize,
    offset: usize,
    len: usize,
) -> impl Iterator<Item = Span> {
    let mut passed = 0;
    extents.iter().filter_map(move |extent| {
        let first = passed;
        passed += extent.len as usize;
        let (from, to) = (first.max(offset), passed.min(offset + len));
        let remote = extent.addr + (from - first) as u64;
        (from < to).then(|| Span::new(start + (from - offset), remote, to - from))
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn spans_pair_each_byte_of_the_buffers_with_the_same_byte_of_the_extents(
            extents in vec((0..1000_u64, 0..20_u64), 0..8),
            start in 0..30_usize,
            padding in 0..10_usize,
            offset in any::<prop::sample::Index>(),
        ) {
            let extents: Vec<_> = extents.into_iter().map(|(addr, len)| Extent { addr, len }).collect();
            let remote = extents.iter().flat_map(|it| it.addr..it.addr + it.len);
            let offset = offset.index(remote.clone().count() + 1);
            let mut expected: Vec<_> = (start..).zip(remote.skip(offset)).collect();
            expected.truncate(expected.len().saturating_sub(padding));

            let pairs = |span: Span| (span.offset..).zip(span.remote..).take(span.len);
            let paired = spans(&extents, start, offset, expected.len()).flat_map(pairs);
            prop_assert_eq!(paired.collect::<Vec<_>>(), expected);
        }
    }
}
