//! Moving objects between their buffers and their placements, in one batch for each donor.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use store_protocol::{Extent, Id, Placement};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use transport_core::{Error, Operation, Outcome, Protocol, Request, Result, Span, TransferFuture};

use crate::Buffers;
use crate::client::Shared;
use crate::routes::{Route, Routes};

/// Transfers that are being gathered.
pub(crate) struct Plan<'a> {
    operation: Operation,
    routes: &'a [Arc<Route>],
    /// One for each route.
    legs: Vec<(Vec<Cargo>, Vec<Request>)>,
}

/// Transfers in flight. Dropping them cancels them.
pub(crate) struct Transfers {
    legs: Vec<Leg>,
    /// A donor's silence after which its transfers are given up.
    patience: Duration,
}

/// One object's finished transfer.
pub(crate) struct Landed {
    /// The number that it was [added](Plan::add) under.
    pub(crate) tag: usize,
    pub(crate) placement: Id,
    pub(crate) buffers: Buffers,
    pub(crate) result: Result<Protocol>,
}

/// The transfers with one donor.
struct Leg {
    route: Arc<Route>,
    cargo: Vec<Cargo>,
    flight: Flight,
}

/// One object of a leg, which has one request.
struct Cargo {
    tag: usize,
    placement: Id,
}

enum Flight {
    Submitted(TransferFuture),
    /// The first contact with a donor is made in a task, so that it holds up no other leg.
    Opening(AbortOnDropHandle<Result<TransferFuture, Unsent>>),
}

/// Requests that were never submitted, and why.
type Unsent = (Error, Vec<Request>);

impl<'a> Plan<'a> {
    pub(crate) fn new(operation: Operation, routes: &'a [Arc<Route>]) -> Self {
        Self {
            operation,
            routes,
            legs: routes.iter().map(|_| Default::default()).collect(),
        }
    }

    /// Adds the first `len` bytes of `buffers` and of `placement`. Both must be that long.
    pub(crate) fn add(&mut self, tag: usize, buffers: Buffers, placement: &Placement, len: usize) {
        self.load(
            tag,
            buffers,
            placement,
            spans(&placement.extents, 0, 0, len),
        );
    }

    /// Adds each buffer whole, paired with the bytes of `placement` from its offset on. Those must
    /// be there.
    pub(crate) fn add_ranges(
        &mut self,
        tag: usize,
        buffers: Buffers,
        placement: &Placement,
        offsets: &[usize],
    ) {
        let (mut all, mut start) = (Vec::new(), 0);
        for (buffer, &offset) in buffers.iter().zip(offsets) {
            all.extend(spans(&placement.extents, start, offset, buffer.len()));
            start += buffer.len();
        }
        self.load(tag, buffers, placement, all);
    }

    fn load(
        &mut self,
        tag: usize,
        buffers: Buffers,
        placement: &Placement,
        spans: impl IntoIterator<Item = Span>,
    ) {
        let (cargo, requests) = &mut self.legs[placement.site as usize];
        cargo.push(Cargo {
            tag,
            placement: placement.id,
        });
        requests.push(Request::with_spans(self.operation, buffers, spans));
    }

    /// Starts the transfers, under `token` if there is one.
    pub(crate) fn launch(
        self,
        client: &Shared,
        token: Option<Id>,
        patience: Duration,
    ) -> Transfers {
        let legs = self.routes.iter().zip(self.legs);
        let legs = legs.filter(|(_, (cargo, _))| !cargo.is_empty());
        let legs = legs.map(|(route, (cargo, requests))| Leg {
            route: route.clone(),
            cargo,
            flight: Flight::start(&client.runtime, route, token, requests, patience),
        });
        Transfers {
            legs: legs.collect(),
            patience,
        }
    }
}

impl Transfers {
    pub(crate) fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    /// Hands each transfer to `land` as its leg ends, and tells `routes` of donors that failed.
    pub(crate) async fn finish(self, routes: &Routes, mut land: impl FnMut(&Arc<Route>, Landed)) {
        let arrive = |leg: Leg| async move {
            let arrival = match leg.flight.submitted().await {
                Ok(transfer) => Ok(watch(transfer, &leg.route, self.patience).await),
                Err(unsent) => Err(unsent),
            };
            (leg.route, leg.cargo, arrival)
        };
        let mut arrivals: FuturesUnordered<_> = self.legs.into_iter().map(arrive).collect();
        while let Some((route, cargo, arrival)) = arrivals.next().await {
            let mut has_failed = false;
            let land = |landed: Landed| {
                has_failed |= landed.result.as_ref().is_err_and(is_donors_fault);
                land(&route, landed);
            };
            match arrival {
                Ok((outcomes, stall)) => unload(cargo, outcomes, stall).for_each(land),
                Err((error, requests)) => turn_back(cargo, requests, &error).for_each(land),
            }
            if has_failed {
                routes.suspect(&route);
            }
        }
    }
}

/// Waits for `transfer`, and cancels it if its donor falls silent, which the error then says.
async fn watch(
    mut transfer: TransferFuture,
    route: &Route,
    patience: Duration,
) -> (Vec<Outcome>, Option<Error>) {
    tokio::select! {
        biased;
        outcomes = &mut transfer => (outcomes, None),
        stall = route.silence(patience) => {
            transfer.cancel();
            (transfer.await, Some(stall))
        }
    }
}

/// Whether `error` would recur with any donor.
pub(crate) fn is_local_fault(error: &Error) -> bool {
    matches!(
        error.reason(),
        Error::NotRegistered { .. } | Error::OutOfBounds { .. } | Error::Io { .. } | Error::Closed
    )
}

/// Whether `error` is a reason to prefer another donor. A fence is the master's doing.
pub(crate) fn is_donors_fault(error: &Error) -> bool {
    !is_local_fault(error) && !is_fence(error)
}

pub(crate) fn is_fence(error: &Error) -> bool {
    matches!(error.reason(), Error::Fenced { .. })
}

/// Whether the donor fell silent, which may pass.
pub(crate) fn is_stall(error: &Error) -> bool {
    matches!(error.reason(), Error::TimedOut { .. })
}

/// If the transfer was given up, `stall` is the reason.
fn unload(
    cargo: Vec<Cargo>,
    outcomes: Vec<Outcome>,
    stall: Option<Error>,
) -> impl Iterator<Item = Landed> {
    let explain = move |error: &Error| match (&stall, error.reason()) {
        (Some(stall), Error::Cancelled) => stall.clone(),
        _ => error.clone(),
    };
    let nothing_moved = || Error::Invalid("the master placed an object of no bytes".into());
    cargo
        .into_iter()
        .zip(outcomes)
        .map(move |(cargo, outcome)| {
            let result = outcome.result().map_err(&explain);
            let result = result.and_then(|()| outcome.protocol().ok_or_else(nothing_moved));
            cargo.land(outcome.into_buffers(), result)
        })
}

fn turn_back(
    cargo: Vec<Cargo>,
    requests: Vec<Request>,
    error: &Error,
) -> impl Iterator<Item = Landed> {
    let objects = cargo.into_iter().zip(requests);
    objects.map(|(cargo, request)| cargo.land(request.into_buffers(), Err(error.clone())))
}

impl Cargo {
    fn land(self, buffers: Buffers, result: Result<Protocol>) -> Landed {
        Landed {
            tag: self.tag,
            placement: self.placement,
            buffers,
            result,
        }
    }
}

impl Flight {
    fn start(
        runtime: &Handle,
        route: &Arc<Route>,
        token: Option<Id>,
        requests: Vec<Request>,
        patience: Duration,
    ) -> Self {
        if let Some(peer) = route.peer(token) {
            return Self::Submitted(peer.submit(requests));
        }
        let route = route.clone();
        Self::Opening(AbortOnDropHandle::new(runtime.spawn(async move {
            match route.open(token, patience).await {
                Ok(peer) => Ok(peer.submit(requests)),
                Err(error) => Err((error, requests)),
            }
        })))
    }

    async fn submitted(self) -> Result<TransferFuture, Unsent> {
        match self {
            Self::Submitted(future) => Ok(future),
            Self::Opening(task) => task.await.unwrap_or(Err((Error::Closed, Vec::new()))),
        }
    }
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
