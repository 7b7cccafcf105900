//! Batch gets that outlast the call that starts them.
//!
//! These are calls of the store like any other, so that a close stops each, waits for its memory,
//! and leaves its result to be collected.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Store,
    arguments::{Keys, Ranges},
    codes::PerKey,
    direct,
};
use crate::runtime;

/// Dropping it stops the gets, and waits until they have let go of their memory.
#[derive(Debug, Default)]
pub(super) struct Background(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    last_token: u64,
    running: HashMap<u64, CancellationToken>,
    finished: VecDeque<Finished>,
}

#[derive(Debug)]
pub(super) struct Finished {
    pub(super) token: u64,
    pub(super) keys: Keys,
    pub(super) lens: PerKey<i64>,
}

impl Background {
    /// Starts a get, unless `limit` are uncollected. Tokens count up from one. `announce` is called
    /// once the get can be collected.
    pub(super) fn start(
        &self,
        store: &Store,
        (keys, ranges): (Keys, Ranges),
        limit: usize,
        announce: impl FnOnce() + Send + 'static,
    ) -> PyResult<Option<u64>> {
        let lead = runtime::lead_runtime()?;
        let connection = store.connection();
        let home = connection.as_ref().map_or(lead.handle(), |it| it.home);
        let mut state = self.0.state.lock();
        if state.in_flight() >= limit {
            return Ok(None);
        }
        state.last_token += 1;
        let token = state.last_token;

        let get = connection.map(|it| it.call(|call| direct::get(call, keys.clone(), ranges)));
        let stop = get.as_ref().map(|(stop, _)| stop.clone());
        state.running.insert(token, stop.unwrap_or_default());
        drop(state);

        let (shared, unattended) = (self.0.clone(), lead.unattended());
        home.spawn(async move {
            let lens = async { get?.1.await }.await;
            shared.finish(Finished { token, keys, lens });
            announce();
            drop(unattended);
        });
        Ok(Some(token))
    }

    /// The gets that have been started and not collected.
    pub(super) fn in_flight(&self) -> usize {
        self.0.state.lock().in_flight()
    }

    pub(super) fn running(&self) -> usize {
        self.0.state.lock().running.len()
    }

    /// Collects the get that finished first.
    pub(super) fn take(&self) -> Option<Finished> {
        self.0.state.lock().finished.pop_front()
    }

    /// Waits until there is a get to [`take`](Self::take). With `unless_idle` it gives false once
    /// none is in flight.
    pub(super) async fn ready(&self, unless_idle: bool) -> bool {
        let poll = |state: &mut State| match state.finished.is_empty() {
            true => (unless_idle && state.running.is_empty()).then_some(false),
            false => Some(true),
        };
        self.0.until(poll).await
    }

    /// Stops one get, waits until it has let go of its memory, and discards its result.
    pub(super) async fn stop(&self, token: u64) {
        let poll = |state: &mut State| match state.running.get(&token) {
            Some(stop) => {
                stop.cancel();
                None
            }
            None => {
                state.finished.retain(|it| it.token != token);
                Some(())
            }
        };
        self.0.until(poll).await;
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let shared = self.0.clone();
        (shared.state.lock().running.values()).for_each(CancellationToken::cancel);
        let is_idle = |state: &mut State| state.running.is_empty().then_some(());
        runtime::finish(async move { shared.until(is_idle).await });
    }
}

impl Shared {
    fn finish(&self, finished: Finished) {
        let mut state = self.state.lock();
        state.running.remove(&finished.token);
        state.finished.push_back(finished);
        drop(state);
        self.changed.notify_waiters();
    }

    async fn until<T>(&self, poll: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            // Made before the check, so that it hears of any change after it.
            let changed = self.changed.notified();
            let outcome = poll(&mut self.state.lock());
            match outcome {
                Some(outcome) => return outcome,
                None => changed.await,
            }
        }
    }
}

impl State {
    fn in_flight(&self) -> usize {
        self.running.len() + self.finished.len()
    }
}
