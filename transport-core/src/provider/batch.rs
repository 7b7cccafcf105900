use std::{fmt, mem, sync::Arc};

use smallvec::SmallVec;

use super::{InFlight, Observer};
use crate::{
    Buffer, Error, Outcome, Protocol, Request, Result, TransferFuture, copy::DeviceQueue,
    future::Completion, request::Progress,
};

/// Requests on their way to a transport, or back from one.
///
/// Each request is pending or has a result. A transport works on the pending ones only, so a batch
/// that came back can be sent on with some of its failures made pending again. Dropping the batch
/// resolves its future.
pub struct Batch {
    pub(super) requests: Vec<Request>,
    pub(super) completion: Arc<Completion>,
    /// The devices whose default streams it has yet to wait for.
    pub(super) unordered: SmallVec<[&'static DeviceQueue; 1]>,
    device: Option<&'static DeviceQueue>,
    pub(super) on_return: Option<Box<dyn FnOnce(Batch) + Send + Sync>>,
}

impl Batch {
    /// A batch and its future. Empty and malformed requests get their results here.
    pub fn new(mut requests: Vec<Request>) -> (Self, TransferFuture) {
        for request in &mut requests {
            let result = match request.validate() {
                Ok(()) => request.is_empty().then_some(Ok(())),
                Err(error) => Some(Err(Box::new(error))),
            };
            request.protocol = None;
            request.progress = Progress {
                result,
                ..Progress::default()
            };
        }
        let completion = Arc::<Completion>::default();
        let future = TransferFuture::new(completion.clone());
        let buffers = requests.iter().flat_map(|request| request.buffers().iter());
        let unordered = DeviceQueue::of(buffers.map(Buffer::region));
        let batch = Self {
            device: unordered.first().copied(),
            unordered,
            requests,
            completion,
            on_return: None,
        };
        (batch, future)
    }

    /// One batch for each distinct destination, and a single future that keeps the order given.
    pub fn grouped<D: PartialEq>(
        requests: impl IntoIterator<Item = (D, Request)>,
    ) -> (Vec<(D, Self)>, TransferFuture) {
        let mut groups: Vec<(D, Vec<Request>)> = Vec::new();
        let mut origins = Vec::new();
        for (destination, request) in requests {
            let known = groups.iter().rposition(|(other, _)| *other == destination);
            let group = known.unwrap_or_else(|| {
                groups.push((destination, Vec::new()));
                groups.len() - 1
            });
            groups[group].1.push(request);
            origins.push(group);
        }
        let (batches, futures) = groups
            .into_iter()
            .map(|(destination, requests)| {
                let (batch, future) = Self::new(requests);
                ((destination, batch), future)
            })
            .unzip();
        (batches, TransferFuture::merge(futures, origins))
    }

    /// Whether the batch has no requests at all.
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The queue of the first device that any of the buffers is on.
    pub fn device(&self) -> Option<&'static DeviceQueue> {
        self.device
    }

    /// Begins an attempt at the pending requests. `observer` hears how it went.
    pub fn start(self, protocol: Protocol, observer: Observer) -> InFlight {
        InFlight::new(self, protocol, observer)
    }

    /// Has the next attempt end in `on_return` instead of resolving the future.
    ///
    /// It runs on one of the transport's threads, so it must not block or call the transport.
    pub fn on_return(&mut self, on_return: impl FnOnce(Batch) + Send + Sync + 'static) {
        self.on_return = Some(Box::new(on_return));
    }

    /// Fails each pending request that `check` refuses.
    pub fn screen(&mut self, mut check: impl FnMut(&Request) -> Result<()>) {
        for request in self
            .requests
            .iter_mut()
            .filter(|request| request.is_pending())
        {
            if let Err(error) = check(request) {
                request.progress.result = Some(Err(Box::new(error)));
            }
        }
    }

    /// The requests that have no result yet.
    pub fn pending(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| request.is_pending())
    }

    /// The requests that have failed, with their errors.
    pub fn failures(&self) -> impl Iterator<Item = (&Request, &Error)> {
        self.requests
            .iter()
            .filter_map(|request| match &request.progress.result {
                Some(Err(error)) => Some((request, &**error)),
                _ => None,
            })
    }

    /// Lets `revise` correct the error of each failed request.
    pub fn revise(&mut self, mut revise: impl FnMut(&mut Error)) {
        for request in &mut self.requests {
            if let Some(Err(error)) = &mut request.progress.result {
                revise(error);
            }
        }
    }

    /// Makes the failed requests that `select` picks pending again, and returns whether there were
    /// any. A write whose outcome is unknown is never picked, lest it overtake its own repeat.
    pub fn retry(&mut self, mut select: impl FnMut(&Request, &Error) -> bool) -> bool {
        let mut any = false;
        for request in &mut self.requests {
            if let Some(Err(error)) = &request.progress.result
                && !error.is_outcome_unknown()
                && select(request, error)
                && request.validate().is_ok()
            {
                request.progress = Progress::default();
                any = true;
            }
        }
        any
    }

    /// Whether the caller has cancelled the batch or dropped its future.
    pub fn is_cancelled(&self) -> bool {
        self.completion.is_cancelled()
    }

    /// The error of a request that was given up with no reason stated.
    pub(super) fn interruption(&self) -> Error {
        match self.is_cancelled() {
            true => Error::Cancelled,
            false => Error::Closed,
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let interruption = self.interruption();
        self.screen(|_| Err(interruption.clone()));
        let requests = mem::take(&mut self.requests);
        self.completion
            .resolve(requests.into_iter().map(Outcome).collect());
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} requests)", self.requests.len())
    }
}
