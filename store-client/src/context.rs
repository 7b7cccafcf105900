//! Many batch gets in flight, collected in the order they finish.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::batch::Batch;
use crate::driver::get;
use crate::{Buffers, Client, Completions, Found, Outcome, Token, WaitError};

/// Runs up to a fixed number of batch gets in the background, and hands each over when it is done.
///
/// It works from async code and from plain threads, several at once. Dropping it cancels the gets
/// in flight, whose buffers are freed once the transports have let go of them.
#[derive(Debug)]
pub struct AsyncGetContext {
    client: Client,
    gets: Arc<Completions<Outcomes>>,
    /// One for all gets, so that a submit allocates none.
    dropped: CancellationToken,
}

type Outcomes = Vec<Outcome<Found>>;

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

impl AsyncGetContext {
    /// A context for up to `max_concurrency` uncollected operations of `client`.
    pub fn new(client: &Client, max_concurrency: usize) -> Self {
        Self {
            client: client.clone(),
            gets: Arc::new(Completions::new(max_concurrency)),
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
        let Some(token) = self.gets.begin(None) else {
            let targets = targets.into_iter().map(Into::into).collect();
            return Err(ContextFull { targets });
        };
        let mut envelope = Envelope {
            gets: self.gets.clone(),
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
        self.gets.in_flight()
    }

    /// Collects the operation that finished first, waiting for one if need be.
    ///
    /// With no timeout it fails as [`Idle`](WaitError::Idle) as soon as nothing is in flight. With
    /// one, it also waits for later submits. Dropping this future loses no operation.
    pub async fn wait_any(&self, timeout: Option<Duration>) -> Result<Completed, WaitError> {
        let (token, outcomes) = self.gets.next(timeout).await?;
        Ok(Completed { token, outcomes })
    }

    /// [`wait_any`](Self::wait_any) for a thread that is not running the client's runtime.
    pub fn wait_any_blocking(&self, timeout: Option<Duration>) -> Result<Completed, WaitError> {
        let (token, outcomes) = self.gets.next_blocking(timeout)?;
        Ok(Completed { token, outcomes })
    }
}

impl Drop for AsyncGetContext {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// Delivers an operation when dropped, so that one whose runtime shut down still ends.
struct Envelope {
    gets: Arc<Completions<Outcomes>>,
    token: Token,
    keys: usize,
    outcomes: Option<Outcomes>,
}

impl Envelope {
    fn fill(&mut self, outcomes: Outcomes) {
        self.outcomes = Some(outcomes);
    }
}

impl Drop for Envelope {
    fn drop(&mut self) {
        let outcomes = (self.outcomes.take()).unwrap_or_else(|| Outcome::all_closed(self.keys));
        self.gets.finish(self.token, outcomes);
    }
}
