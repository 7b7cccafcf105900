//! Where operations that run in the background meet those who wait for them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// A bounded number of operations, and their results in the order they finish.
///
/// An [`AsyncGetContext`](crate::AsyncGetContext) is one of these and a client. Use it directly if
/// you spawn the gets yourself, as a binding does that lends them foreign memory. Dropping any of
/// its futures loses no result.
#[derive(Debug)]
pub struct Completions<T> {
    limit: usize,
    state: Mutex<State<T>>,
    tasks: Notify,
    threads: Condvar,
}

#[derive(Debug)]
struct State<T> {
    last_token: u64,
    running: HashMap<Token, Option<CancellationToken>>,
    finished: VecDeque<(Token, T)>,
}

/// Names one operation. Tokens count up from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

/// Why a wait returned no operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// There was no timeout, and nothing to wait for.
    #[error("no operation is in flight")]
    Idle,
    /// The timeout passed.
    #[error("no operation finished in time")]
    TimedOut,
}

impl<T> Completions<T> {
    /// Has room for `limit` uncollected operations.
    pub fn new(limit: usize) -> Self {
        let state = State {
            last_token: 0,
            running: HashMap::new(),
            finished: VecDeque::new(),
        };
        Self {
            limit,
            state: Mutex::new(state),
            tasks: Notify::new(),
            threads: Condvar::new(),
        }
    }

    /// Notes an operation, if there is room. It must [`finish`](Self::finish), cancelled or not.
    /// One with no `stop` cannot be cancelled from here.
    pub fn begin(&self, stop: Option<CancellationToken>) -> Option<Token> {
        let mut state = self.state.lock();
        (state.in_flight() < self.limit).then(|| {
            state.last_token += 1;
            let token = Token(state.last_token);
            state.running.insert(token, stop);
            token
        })
    }

    /// Wakes every waiter: one gets the result, and the others may find nothing left in flight.
    pub fn finish(&self, token: Token, result: T) {
        let mut state = self.state.lock();
        state.running.remove(&token);
        state.finished.push_back((token, result));
        drop(state);
        self.tasks.notify_waiters();
        self.threads.notify_all();
    }

    /// The operations that have begun and not been collected.
    pub fn in_flight(&self) -> usize {
        self.state.lock().in_flight()
    }

    /// Collects the operation that finished first, if any has.
    pub fn take(&self) -> Option<(Token, T)> {
        self.state.lock().finished.pop_front()
    }

    /// Waits until there is something to [`take`](Self::take).
    ///
    /// With no timeout it fails as [`Idle`](WaitError::Idle) as soon as nothing is in flight. With
    /// one, it also waits for operations that begin later.
    pub async fn ready(&self, timeout: Option<Duration>) -> Result<(), WaitError> {
        (self.wait(timeout, |state| state.finished.front().map(|_| ()))).await
    }

    /// [`ready`](Self::ready) and [`take`](Self::take) in one step.
    pub async fn next(&self, timeout: Option<Duration>) -> Result<(Token, T), WaitError> {
        self.wait(timeout, |state| state.finished.pop_front()).await
    }

    /// [`next`](Self::next) for a thread that the operations do not need.
    pub fn next_blocking(&self, timeout: Option<Duration>) -> Result<(Token, T), WaitError> {
        let (started, mut state) = (Instant::now(), self.state.lock());
        loop {
            if let Some(finished) = state.finished.pop_front() {
                return Ok(finished);
            }
            match timeout.map(|timeout| timeout.saturating_sub(started.elapsed())) {
                Some(Duration::ZERO) => return Err(WaitError::TimedOut),
                Some(left) => _ = self.threads.wait_for(&mut state, left),
                None if state.running.is_empty() => return Err(WaitError::Idle),
                None => self.threads.wait(&mut state),
            }
        }
    }

    /// Cancels one operation, waits until it has finished, and discards its result.
    pub async fn cancel(&self, token: Token) {
        let has_finished = |state: &mut State<T>| {
            state.finished.retain(|(it, _)| *it != token);
            let running = state.running.get(&token);
            if let Some(Some(stop)) = running {
                stop.cancel();
            }
            running.is_none().then_some(())
        };
        self.until(has_finished).await;
    }

    /// Cancels the operations that are running, and says how many those are.
    pub fn cancel_all(&self) -> usize {
        let running = &self.state.lock().running;
        running.values().flatten().for_each(|stop| stop.cancel());
        running.len()
    }

    /// Waits until no operation is running.
    pub async fn all_finished(&self) {
        (self.until(|state| state.running.is_empty().then_some(()))).await;
    }

    async fn wait<U>(
        &self,
        timeout: Option<Duration>,
        look: impl Fn(&mut State<T>) -> Option<U>,
    ) -> Result<U, WaitError> {
        let Some(timeout) = timeout else {
            let look_unless_idle = |state: &mut State<T>| match look(state) {
                None if !state.running.is_empty() => None,
                found => Some(found.ok_or(WaitError::Idle)),
            };
            return self.until(look_unless_idle).await;
        };
        let found = tokio::time::timeout(timeout, self.until(look)).await;
        found.or(Err(WaitError::TimedOut))
    }

    async fn until<U>(&self, look: impl Fn(&mut State<T>) -> Option<U>) -> U {
        loop {
            // Made before the look, so that it hears of any change after it.
            let changed = self.tasks.notified();
            let found = look(&mut self.state.lock());
            match found {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }
}

impl<T> State<T> {
    fn in_flight(&self) -> usize {
        self.running.len() + self.finished.len()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_cancel_waits_for_its_operation_and_frees_its_place() {
        let (completions, stop) = (Completions::new(2), CancellationToken::new());
        let cancelled = completions.begin(Some(stop.clone())).unwrap();
        let kept = completions.begin(None).unwrap();
        assert_eq!(completions.begin(None), None);

        let mut cancel = completions.cancel(cancelled).boxed();
        assert_eq!((&mut cancel).now_or_never(), None);
        assert!(stop.is_cancelled());
        completions.finish(cancelled, "stopped");
        completions.finish(kept, "done");
        assert_eq!(cancel.now_or_never(), Some(()));

        assert_eq!(completions.ready(None).now_or_never(), Some(Ok(())));
        assert_eq!(completions.take(), Some((kept, "done")));
        assert_eq!(completions.next_blocking(None), Err(WaitError::Idle));
    }
}
