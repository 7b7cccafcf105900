use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::Outcome;

/// A batch in flight. It yields one [`Outcome`] per request, in the order they were submitted.
///
/// The batch runs whether or not the future is polled. Await it, ask it [`is_ready`], or [`wait`]
/// for it on a plain thread.
///
/// Dropping the future cancels the batch, and frees its buffers once the transport has let go of
/// them. To learn when that is, call [`cancel`] and then wait as usual.
///
/// [`is_ready`]: Self::is_ready
/// [`wait`]: Self::wait
/// [`cancel`]: Self::cancel
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it"]
pub struct TransferFuture(Source);

#[derive(Debug)]
enum Source {
    Batch(Arc<Completion>),
    Merged {
        parts: Vec<TransferFuture>,
        origins: Vec<usize>,
    },
}

impl TransferFuture {
    pub(crate) fn new(completion: Arc<Completion>) -> Self {
        Self(Source::Batch(completion))
    }

    /// One future for several, whose outcomes it interleaves: the `n`th is the next one of
    /// `parts[origins[n]]`.
    pub(crate) fn merge(parts: Vec<Self>, origins: Vec<usize>) -> Self {
        Self(Source::Merged { parts, origins })
    }

    /// Whether every request has finished, so that awaiting or waiting returns at once.
    pub fn is_ready(&self) -> bool {
        self.all(&mut |completion| completion.state.lock().is_resolved)
    }

    /// Asks the transport to stop. Requests that have not finished within the next few tens of
    /// milliseconds fail as [`Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.all(&mut |completion| {
            completion.cancelled.store(true, Ordering::Relaxed);
            true
        });
    }

    /// Blocks this thread until every request has finished. In async code, await instead.
    pub fn wait(mut self) -> Vec<Outcome> {
        self.all(&mut |completion| {
            let mut state = completion.state.lock();
            completion
                .resolved
                .wait_while(&mut state, |state| !state.is_resolved);
            true
        });
        self.take()
    }

    /// Blocks this thread for at most `timeout`, and returns [`is_ready`](Self::is_ready).
    pub fn wait_ready(&self, timeout: Duration) -> bool {
        let started = Instant::now();
        self.all(&mut |completion| {
            let mut state = completion.state.lock();
            let left = timeout.saturating_sub(started.elapsed());
            completion
                .resolved
                .wait_while_for(&mut state, |state| !state.is_resolved, left);
            state.is_resolved
        })
    }

    fn all(&self, test: &mut dyn FnMut(&Completion) -> bool) -> bool {
        match &self.0 {
            Source::Batch(completion) => test(completion),
            Source::Merged { parts, .. } => parts.iter().all(|part| part.all(test)),
        }
    }

    fn take(&mut self) -> Vec<Outcome> {
        match &mut self.0 {
            Source::Batch(completion) => std::mem::take(&mut completion.state.lock().outcomes),
            Source::Merged { parts, origins } => {
                let mut parts: Vec<_> = parts
                    .iter_mut()
                    .map(|part| part.take().into_iter())
                    .collect();
                origins
                    .iter()
                    .filter_map(|&part| parts[part].next())
                    .collect()
            }
        }
    }
}

impl Future for TransferFuture {
    type Output = Vec<Outcome>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let is_ready = self.all(&mut |completion| {
            let mut state = completion.state.lock();
            if !state.is_resolved {
                state.waker = Some(cx.waker().clone());
            }
            state.is_resolved
        });
        match is_ready {
            true => Poll::Ready(self.take()),
            false => Poll::Pending,
        }
    }
}

impl Drop for TransferFuture {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Where a batch and its future meet.
#[derive(Debug, Default)]
pub(crate) struct Completion {
    state: Mutex<State>,
    resolved: Condvar,
    cancelled: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    is_resolved: bool,
    outcomes: Vec<Outcome>,
    waker: Option<Waker>,
}

impl Completion {
    pub(crate) fn resolve(&self, outcomes: Vec<Outcome>) {
        let waker = {
            let mut state = self.state.lock();
            state.is_resolved = true;
            state.outcomes = outcomes;
            state.waker.take()
        };
        self.resolved.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}
