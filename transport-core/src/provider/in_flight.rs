use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Batch;
use crate::{Error, Operation, Protocol, Request, copy::DeviceQueue};

/// How often a task that waits looks whether its batch was cancelled.
const CANCEL_TICK: Duration = Duration::from_millis(20);

/// Hears of a finished attempt, once for its reads and once for its writes, if it had any.
pub type Observer = fn(
    transport: &'static str,
    operation: &'static str,
    bytes: u64,
    requests: u64,
    errors: u64,
    latency: Duration,
);

/// A transport's handle to the memory of a [`Batch`].
///
/// The buffers stay valid, and out of the caller's reach, until the last clone is dropped. A
/// request then succeeds only if all its bytes were reported [`landed`](Self::landed).
#[derive(Clone, Debug)]
pub struct InFlight(Arc<Attempt>);

#[derive(Debug)]
struct Attempt {
    /// `None` only while the attempt is being dropped.
    batch: Option<Batch>,
    len: usize,
    protocol: Protocol,
    observer: Observer,
    started: Instant,
    failures: Mutex<Failures>,
}

#[derive(Debug, Default)]
struct Failures {
    by_request: BTreeMap<usize, Error>,
    rest: Option<Error>,
}

impl InFlight {
    pub(super) fn new(batch: Batch, protocol: Protocol, observer: Observer) -> Self {
        Self(Arc::new(Attempt {
            len: batch
                .pending()
                .map(Request::len)
                .fold(0, usize::saturating_add),
            batch: Some(batch),
            protocol,
            observer,
            started: Instant::now(),
            failures: Mutex::default(),
        }))
    }

    /// How many bytes there are to move.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there is nothing to move.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// As [`Batch::device`].
    pub fn device(&self) -> Option<&'static DeviceQueue> {
        self.0.batch.as_ref()?.device()
    }

    /// The request that a [`Slice`](super::Slice) names.
    ///
    /// # Panics
    ///
    /// If the batch has no such request.
    #[inline]
    pub fn request(&self, index: usize) -> &Request {
        &self.requests()[index]
    }

    /// Reports that `len` more bytes of a request are in the destination's memory. Each byte must
    /// be reported once.
    pub fn landed(&self, request: usize, len: usize) {
        // Dropping the last handle orders this before the count is read.
        self.request(request)
            .progress
            .landed
            .fetch_add(len, Ordering::Relaxed);
    }

    /// Fails a request. Its first error stands, except that an unknown outcome beats a known one.
    pub fn fail(&self, request: usize, error: Error) {
        let by_request = &mut self.0.failures.lock().by_request;
        let stands = |first: &Error| first.is_outcome_unknown() || !error.is_outcome_unknown();
        if !by_request.get(&request).is_some_and(stands) {
            by_request.insert(request, error);
        }
    }

    /// Sets the error of every request that ends neither landed nor failed. The first call counts.
    ///
    /// This vouches that writes which may still land are reported to [`fail`](Self::fail). With no
    /// such word, every unfinished write has an unknown outcome.
    pub fn fail_rest(&self, error: Error) {
        self.0.failures.lock().rest.get_or_insert(error);
    }

    /// Whether the caller has cancelled the batch or dropped its future. Transports look at least
    /// every 50 ms, and then let go.
    pub fn is_cancelled(&self) -> bool {
        self.0.batch.as_ref().is_some_and(Batch::is_cancelled)
    }

    /// Returns once the batch [is cancelled](Self::is_cancelled).
    pub async fn cancelled(&self) {
        while !self.is_cancelled() {
            tokio::time::sleep(CANCEL_TICK).await;
        }
    }

    /// Whether both handles hold the same attempt.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn interruption(&self) -> Error {
        (self.0.batch.as_ref()).map_or(Error::Closed, Batch::interruption)
    }

    #[inline]
    pub(super) fn requests(&self) -> &[Request] {
        self.0.batch.as_ref().map_or(&[], |batch| &batch.requests)
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let Some(mut batch) = self.batch.take() else {
            return;
        };
        let failures = self.failures.get_mut();
        let interruption = batch.interruption();
        let mut totals = [Totals::default(); 2];
        for (index, request) in batch.requests.iter_mut().enumerate() {
            if request.is_pending() {
                let error = failures.take(index, request, &interruption);
                totals[request.operation() as usize].add(request, error.is_none());
                request.protocol = Some(self.protocol);
                request.progress.result = Some(error.map_or(Ok(()), |error| Err(Box::new(error))));
            }
        }

        let latency = self.started.elapsed();
        for operation in [Operation::Read, Operation::Write] {
            let Totals {
                bytes,
                requests,
                errors,
            } = totals[operation as usize];
            if requests > 0 {
                let (transport, operation) = (self.protocol.as_str(), operation.as_str());
                (self.observer)(transport, operation, bytes, requests, errors, latency);
            }
        }
        if let Some(on_return) = batch.on_return.take() {
            on_return(batch);
        }
    }
}

impl Failures {
    fn take(&mut self, index: usize, request: &mut Request, interruption: &Error) -> Option<Error> {
        if let Some(error) = self.by_request.remove(&index) {
            return Some(error);
        }
        if *request.progress.landed.get_mut() == request.len() {
            return None;
        }
        Some(match (&self.rest, request.operation()) {
            (Some(error), _) => error.clone(),
            (None, Operation::Read) => interruption.clone(),
            (None, Operation::Write) => interruption.clone().with_unknown_outcome(),
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    bytes: u64,
    requests: u64,
    errors: u64,
}

impl Totals {
    fn add(&mut self, request: &Request, succeeded: bool) {
        self.requests += 1;
        match succeeded {
            true => self.bytes += request.len() as u64,
            false => self.errors += 1,
        }
    }
}
