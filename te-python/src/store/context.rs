//! The two ways to collect background gets: by waiting for any, and from an event loop.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Arc,
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use rustix::event::{EventfdFlags, eventfd};
use store_client::{Completions, Token};

use super::{
    arguments::{Keys, Ranges},
    cell::{ConnectionCell, Store},
    codes::{self, PerKey},
    transfers,
};
use crate::{process_bound::ProcessBound, runtime};

/// The most gets that one event loop may have in flight.
const MAX_LOOP_GETS: usize = 1 << 20;

/// Runs batch gets in the background, and hands each over when it is done. Threads may share it.
///
/// Dropping it stops the gets in flight, and waits until they have let go of their memory.
#[pyclass(frozen, module = "kvferry.store")]
#[derive(Debug)]
pub(super) struct AsyncGetContext {
    gets: Gets,
    store: Arc<ConnectionCell>,
}

impl AsyncGetContext {
    pub(super) fn new(store: Arc<ConnectionCell>, max_concurrency: isize) -> PyResult<Self> {
        if max_concurrency < 1 {
            return Err(PyValueError::new_err("max_concurrency must be at least 1"));
        }
        store.connection().map_err(unusable)?;
        let gets = Gets::new(max_concurrency.unsigned_abs());
        Ok(Self { gets, store })
    }
}

#[pymethods]
impl AsyncGetContext {
    /// Names no operation.
    #[classattr]
    const INVALID_TOKEN: u64 = 0;

    /// Starts a batch get and returns its token, without waiting for the master or for data.
    ///
    /// Returns `INVALID_TOKEN` only while `max_concurrency` operations are uncollected.
    fn submit(&self, keys: Keys, buffer_ptrs: Vec<u64>, sizes: Vec<usize>) -> PyResult<u64> {
        let ranges = Ranges::One(buffer_ptrs, sizes);
        let token = self.gets.start(&self.store, keys, ranges, || ())?;
        Ok(token.unwrap_or(Self::INVALID_TOKEN))
    }

    /// Returns `(token, results)` of the operation that finished first, with 0 or -1 for each key.
    ///
    /// Returns `(INVALID_TOKEN, [])` after `timeout` seconds or, without one, as soon as nothing is
    /// in flight. Ctrl-C ends the wait and leaves the operations running.
    #[pyo3(signature = (timeout=None))]
    fn wait_any(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(u64, Vec<i32>)> {
        let (gets, started) = (self.gets.get()?, Instant::now());
        let timeout = timeout.map(duration).transpose()?;
        loop {
            if let Some((Token(token), (keys, lens))) = gets.take() {
                let show = |len: Result<_, _>| len.map_or(-1, |_| 0);
                return Ok((token, codes::convert(py, "get", &keys, lens, show)?));
            }
            let left = timeout.map(|it| it.saturating_sub(started.elapsed()));
            if left == Some(Duration::ZERO) || runtime::block_on(py, gets.ready(left))?.is_err() {
                return Ok((Self::INVALID_TOKEN, Vec::new()));
            }
            // Python would raise for a pending signal just after the return, and lose the token.
            py.check_signals()?;
        }
    }

    /// The operations that have been submitted and not yet collected.
    #[getter]
    fn in_flight(&self) -> PyResult<usize> {
        Ok(self.gets.get()?.in_flight())
    }
}

/// The gets of one event loop. Its descriptor is readable when some have finished.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Debug)]
pub(super) struct GetQueue {
    gets: Gets,
    event: Arc<OwnedFd>,
}

#[pymethods]
impl GetQueue {
    #[new]
    fn new() -> io::Result<Self> {
        Ok(Self {
            gets: Gets::new(MAX_LOOP_GETS),
            event: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
        })
    }

    fn fileno(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    fn start(&self, store: &Store, keys: Keys, ptrs: Vec<u64>, sizes: Vec<usize>) -> PyResult<u64> {
        let event = self.event.clone();
        // It fails only if the count is at its limit, and then the descriptor is readable.
        let signal = move || _ = rustix::io::write(&event, &1_u64.to_ne_bytes());
        let token = (self.gets).start(&store.0, keys, Ranges::One(ptrs, sizes), signal)?;
        token.ok_or_else(|| unusable(format!("a loop has at most {MAX_LOOP_GETS} gets in flight")))
    }

    /// The token of each finished get, with a length or a code for each key.
    fn take(&self, py: Python<'_>) -> PyResult<Vec<(u64, Vec<i64>)>> {
        let gets = self.gets.get()?;
        // First, so that a get that finishes meanwhile signals again.
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        let show = |(Token(it), (keys, lens))| Ok((it, codes::numbers(py, "get", &keys, lens)?));
        std::iter::from_fn(|| gets.take()).map(show).collect()
    }

    /// Returns once the get has let go of its memory.
    fn stop(&self, py: Python<'_>, token: u64) {
        if let Ok(gets) = self.gets.get() {
            runtime::wait(py, gets.cancel(Token(token)));
        }
    }
}

impl Drop for GetQueue {
    fn drop(&mut self) {
        if let Ok(running @ 1..) = self.gets.0.get().map(|it| it.cancel_all()) {
            tracing::warn!("an event loop was closed, which stopped its {running} gets in flight");
        }
    }
}

type Finished = (Keys, PerKey<i64>);

/// Calls of a store like any other, so a close stops each and leaves its result to be collected.
#[derive(Debug)]
struct Gets(ProcessBound<Arc<Completions<Finished>>>);

impl Gets {
    fn new(limit: usize) -> Self {
        Self(ProcessBound::new(Arc::new(Completions::new(limit))))
    }

    fn get(&self) -> PyResult<&Arc<Completions<Finished>>> {
        self.0.get().map_err(unusable)
    }

    /// Starts a get, if there is room. `announce` is called once it can be collected.
    fn start(
        &self,
        store: &ConnectionCell,
        keys: Keys,
        ranges: Ranges,
        announce: impl FnOnce() + Send + 'static,
    ) -> PyResult<Option<u64>> {
        let (gets, lead) = (self.get()?.clone(), runtime::lead_runtime()?);
        let connection = store.connection();
        let home = connection.as_ref().map_or(lead.handle(), |it| it.home);
        let get = connection.map(|it| it.call(|call| transfers::get(call, keys.clone(), ranges)));
        let stop = get.as_ref().ok().map(|(stop, _)| stop.clone());
        let Some(token) = gets.begin(stop) else {
            return Ok(None);
        };
        let unattended = lead.unattended();
        home.spawn(async move {
            gets.finish(token, (keys, async { get?.1.await }.await));
            announce();
            drop(unattended);
        });
        Ok(Some(token.0))
    }
}

impl Drop for Gets {
    fn drop(&mut self) {
        if let Ok(gets) = self.0.get().cloned() {
            gets.cancel_all();
            runtime::finish(async move { gets.all_finished().await });
        }
    }
}

fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(PyValueError::new_err("timeout must be 0 seconds or more")),
    }
}

fn unusable(cause: impl ToString) -> PyErr {
    PyRuntimeError::new_err(cause.to_string())
}
