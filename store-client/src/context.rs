//! Many batch gets in flight, collected in the order they finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::batch::Batch;
use crate::driver::get;
use crate::{Buffers, Client, Found, Outcome};

/// Runs up to a fixed number of batch gets in the background, and hands each over when it is done.
///
/// It works from async code and from plain threads, several at once. Dropping it cancels the gets
/// in flight, whose buffers are freed once the transports have let go of them.
#[derive(Debug)]
pub struct AsyncGetContext {
    client: Client,
    max_concurrency: usize,
    mailbox: Arc<Mailbox>,
    dropped: CancellationToken,
}

/// Names one operation of an [`AsyncGetContext`]. Tokens count up from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(u64);

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

/// A finished operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed {
    /// What [`AsyncGetContext::submit`] returned for it.
    pub token: Token,
    /// One for each key, in the order they were submitted.
    pub outcomes: Vec<Outcome<Found>>,
}

/// The refusal of a submit while `max_concurrency` operations are uncollected.
#[derive(Debug, thiserror::Error)]
#[error("the context is full; collect an operation with `wait_any` first")]
#[non_exhaustive]
pub struct ContextFull {
    /// The targets of the refused submit.
    pub targets: Vec<Buffers>,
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

impl AsyncGetContext {
    /// A context for up to `max_concurrency` uncollected operations of `client`.
    pub fn new(client: &Client, max_concurrency: usize) -> Self {
        Self {
            client: client.clone(),
            max_concurrency,
            mailbox: Arc::default(),
            dropped: CancellationToken::new(),
        }
    }

    /// Starts a [`batch_get`](Client::batch_get), waiting neither for the master nor for data.
    ///
    /// A full context is the only refusal. Every other error comes with the operation's outcomes.
    pub fn submit(
        &self,
        keys: &[impl AsRef<[u8]>],
        targets: impl IntoIterator<Item: Into<Buffers>>,
    ) -> Result<Token, ContextFull> {
        let Some(token) = self.mailbox.admit(self.max_concurrency) else {
            let targets = targets.into_iter().map(Into::into).collect();
            return Err(ContextFull { targets });
        };
        let mut envelope = Envelope {
            mailbox: self.mailbox.clone(),
            token,
            keys: keys.len(),
            outcomes: None,
        };
        let (client, batch) = (self.client.0.clone(), Batch::new(keys, targets));
        let get = async move {
            envelope.fill(get::run(client, batch).await);
        };
        let get = self.dropped.clone().run_until_cancelled_owned(get);
        self.client.0.runtime.spawn(get);
        Ok(token)
    }

    /// The operations that have been submitted and not yet collected.
    pub fn in_flight(&self) -> usize {
        self.mailbox.state.lock().in_flight
    }

    /// Collects the operation that finished first, waiting for one if need be.
    ///
    /// With no timeout it fails as [`Idle`](WaitError::Idle) as soon as nothing is in flight. With
    /// one, it also waits for later submits. Dropping this future loses no operation.
    pub async fn wait_any(&self, timeout: Option<Duration>) -> Result<Completed, WaitError> {
        let collected = async {
            loop {
                // Made before the check, so that it hears of any change after it.
                let changed = self.mailbox.tasks.notified();
                let outcome = self.mailbox.state.lock().collect(timeout);
                match outcome {
                    Some(outcome) => return outcome,
                    None => changed.await,
                }
            }
        };
        match timeout {
            Some(timeout) => tokio::time::timeout(timeout, collected).await,
            None => Ok(collected.await),
        }
        .unwrap_or(Err(WaitError::TimedOut))
    }

    /// [`wait_any`](Self::wait_any) for a thread that is not running the client's runtime.
    pub fn wait_any_blocking(&self, timeout: Option<Duration>) -> Result<Completed, WaitError> {
        let started = Instant::now();
        let mut state = self.mailbox.state.lock();
        loop {
            if let Some(outcome) = state.collect(timeout) {
                return outcome;
            }
            match timeout.map(|timeout| timeout.saturating_sub(started.elapsed())) {
                Some(Duration::ZERO) => return Err(WaitError::TimedOut),
                Some(left) => _ = self.mailbox.threads.wait_for(&mut state, left),
                None => self.mailbox.threads.wait(&mut state),
            }
        }
    }
}

impl Drop for AsyncGetContext {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// Where finished operations meet those who wait for them.
#[derive(Debug, Default)]
struct Mailbox {
    state: Mutex<State>,
    tasks: Notify,
    threads: Condvar,
}

#[derive(Debug, Default)]
struct State {
    last_token: u64,
    in_flight: usize,
    finished: VecDeque<Completed>,
}

impl State {
    /// How a wait with `timeout` ends, if it can end now.
    fn collect(&mut self, timeout: Option<Duration>) -> Option<Result<Completed, WaitError>> {
        let Some(completed) = self.finished.pop_front() else {
            return (self.in_flight == 0 && timeout.is_none()).then_some(Err(WaitError::Idle));
        };
        self.in_flight -= 1;
        Some(Ok(completed))
    }
}

impl Mailbox {
    fn admit(&self, max_concurrency: usize) -> Option<Token> {
        let mut state = self.state.lock();
        (state.in_flight < max_concurrency).then(|| {
            state.in_flight += 1;
            state.last_token += 1;
            Token(state.last_token)
        })
    }

    /// Wakes every waiter: one gets the operation, and the others may find the context idle.
    fn deliver(&self, completed: Completed) {
        self.state.lock().finished.push_back(completed);
        self.tasks.notify_waiters();
        self.threads.notify_all();
    }
}

/// Delivers an operation when dropped, so that one whose runtime shut down still ends.
struct Envelope {
    mailbox: Arc<Mailbox>,
    token: Token,
    keys: usize,
    outcomes: Option<Vec<Outcome<Found>>>,
}

impl Envelope {
    fn fill(&mut self, outcomes: Vec<Outcome<Found>>) {
        self.outcomes = Some(outcomes);
    }
}

impl Drop for Envelope {
    fn drop(&mut self) {
        let outcomes = self.outcomes.take();
        self.mailbox.deliver(Completed {
            token: self.token,
            outcomes: outcomes.unwrap_or_else(|| Outcome::all_closed(self.keys)),
        });
    }
}
