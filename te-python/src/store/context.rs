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

use super::{
    Store,
    arguments::{Keys, Ranges},
    background::{Background, Finished},
    codes,
};
use crate::{process::ProcessBound, runtime};

/// The most gets that one event loop may have in flight.
const MAX_LOOP_GETS: usize = 1 << 20;

/// Runs batch gets in the background, and hands each over when it is done. Threads may share it.
///
/// Dropping it stops the gets in flight, and waits until they have let go of their memory.
#[pyclass(frozen, module = "kvferry.store")]
#[derive(Debug)]
pub(super) struct AsyncGetContext {
    gets: ProcessBound<Background>,
    max_concurrency: usize,
    store: Py<Store>,
}

#[pymethods]
impl AsyncGetContext {
    /// Names no operation.
    #[classattr]
    const INVALID_TOKEN: u64 = 0;

    #[new]
    fn new(store: Py<Store>, max_concurrency: isize) -> PyResult<Self> {
        if max_concurrency < 1 {
            return Err(PyValueError::new_err("max_concurrency must be at least 1"));
        }
        store.get().connection().map_err(unusable)?;
        Ok(Self {
            gets: ProcessBound::new(Background::default()),
            max_concurrency: max_concurrency.unsigned_abs(),
            store,
        })
    }

    /// Starts a batch get and returns its token, without waiting for the master or for data.
    ///
    /// Returns `INVALID_TOKEN` only while `max_concurrency` operations are uncollected.
    fn submit(&self, keys: Keys, buffer_ptrs: Vec<u64>, sizes: Vec<usize>) -> PyResult<u64> {
        let batch = (keys, Ranges::One(buffer_ptrs, sizes));
        let gets = self.gets.get().map_err(unusable)?;
        let token = gets.start(self.store.get(), batch, self.max_concurrency, || ())?;
        Ok(token.unwrap_or(Self::INVALID_TOKEN))
    }

    /// Returns `(token, results)` of the operation that finished first, with 0 or -1 for each key.
    ///
    /// Returns `(INVALID_TOKEN, [])` after `timeout` seconds or, without one, as soon as nothing is
    /// in flight. Ctrl-C ends the wait and leaves the operations running.
    #[pyo3(signature = (timeout=None))]
    fn wait_any(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(u64, Vec<i32>)> {
        let gets = self.gets.get().map_err(unusable)?;
        let timeout = timeout.map(duration).transpose()?;
        let started = Instant::now();
        let Finished { token, keys, lens } = loop {
            if let Some(finished) = gets.take() {
                break finished;
            }
            let is_ready = match timeout.map(|it| it.saturating_sub(started.elapsed())) {
                Some(Duration::ZERO) => false,
                Some(left) => runtime::block_on(py, async {
                    (tokio::time::timeout(left, gets.ready(false)).await).is_ok()
                })?,
                None => runtime::block_on(py, gets.ready(true))?,
            };
            if !is_ready {
                return Ok((Self::INVALID_TOKEN, Vec::new()));
            }
            // Python would raise for a pending signal just after the return, and lose the token.
            py.check_signals()?;
        };
        let results = codes::convert(py, "get", &keys, lens, |len| len.map_or(-1, |_| 0))?;
        Ok((token, results))
    }

    /// The operations that have been submitted and not yet collected.
    #[getter]
    fn in_flight(&self) -> PyResult<usize> {
        Ok(self.gets.get().map_err(unusable)?.in_flight())
    }
}

/// The gets of one event loop. Its descriptor is readable when some have finished.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Debug)]
pub(super) struct GetQueue {
    gets: ProcessBound<Background>,
    bell: Arc<OwnedFd>,
}

#[pymethods]
impl GetQueue {
    #[new]
    fn new() -> io::Result<Self> {
        Ok(Self {
            gets: ProcessBound::new(Background::default()),
            bell: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
        })
    }

    fn fileno(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    fn start(&self, store: &Store, keys: Keys, ptrs: Vec<u64>, sizes: Vec<usize>) -> PyResult<u64> {
        let bell = self.bell.clone();
        // It fails only if the count is at its limit, and then the bell is ringing.
        let ring = move || _ = rustix::io::write(&bell, &1_u64.to_ne_bytes());
        let gets = self.gets.get().map_err(unusable)?;
        let token = gets.start(store, (keys, Ranges::One(ptrs, sizes)), MAX_LOOP_GETS, ring)?;
        token.ok_or_else(|| unusable(format!("a loop has at most {MAX_LOOP_GETS} gets in flight")))
    }

    /// The token of each finished get, with a length or a code for each key.
    fn take(&self, py: Python<'_>) -> PyResult<Vec<(u64, Vec<i64>)>> {
        let gets = self.gets.get().map_err(unusable)?;
        // First, so that a get that finishes meanwhile rings again.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let convert = |it: Finished| Ok((it.token, codes::numbers(py, "get", &it.keys, it.lens)?));
        std::iter::from_fn(|| gets.take()).map(convert).collect()
    }

    /// Returns once the get has let go of its memory.
    fn stop(&self, py: Python<'_>, token: u64) {
        if let Ok(gets) = self.gets.get() {
            runtime::wait(py, gets.stop(token));
        }
    }
}

impl Drop for GetQueue {
    fn drop(&mut self) {
        if let Ok(running @ 1..) = self.gets.get().map(Background::running) {
            tracing::warn!("an event loop was closed, which stopped its {running} gets in flight");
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
