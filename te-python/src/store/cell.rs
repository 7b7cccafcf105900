//! The connection that a store has or lacks, and waiting for calls on it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use store_client::{Error, Result, embedded::codes::of_open};
use tokio::runtime::Handle;

use super::{
    arguments::{Keys, invalid},
    codes::{self, Numbers},
    connection::{Call, Connection, Settings},
};
use crate::{logging, process_bound::ProcessBound, runtime};

/// The base of `MooncakeDistributedStore`. Its contexts share the cell, and so keep it open.
#[pyclass(frozen, subclass, module = "kvferry._native")]
#[derive(Debug)]
pub(super) struct Store(pub(super) Arc<ConnectionCell>);

/// It belongs to the process that first opens it. Dropping it closes the connection.
#[derive(Debug, Default)]
pub(super) struct ConnectionCell(OnceLock<ProcessBound<Mutex<Option<Arc<Connection>>>>>);

/// The future of a call.
pub(super) trait Work<T>: Future<Output = Result<T>> + Send + 'static {}

impl<T, F: Future<Output = Result<T>> + Send + 'static> Work<T> for F {}

impl ConnectionCell {
    pub(super) fn open(&self, py: Python<'_>, settings: Settings) -> PyResult<i64> {
        let refuse = |error| codes::number(py, "setup", Err(error));
        let taken = || invalid("the store is set up already; close it first");
        let cell = match (self.0.get_or_init(|| ProcessBound::new(Mutex::default()))).get() {
            Ok(cell) if cell.lock().is_some() => return refuse(taken()),
            Ok(cell) => cell,
            Err(error) => return refuse(error.into()),
        };
        let connection = match Connection::open(py, settings)? {
            Ok(connection) => connection,
            Err(error) => return logging::failed(py, "setup", of_open(&error), error),
        };
        // Another thread may have set it up meanwhile.
        if Arc::ptr_eq(cell.lock().get_or_insert(connection.clone()), &connection) {
            return Ok(0);
        }
        connection.close(py, None)?;
        refuse(taken())
    }

    pub(super) fn close(&self, py: Python<'_>, within: Option<Duration>) -> PyResult<()> {
        let (Ok(cell), Ok(connection)) = (self.get(), self.connection()) else {
            return Ok(());
        };
        // It stays in the cell until then, so that a second close waits too.
        let closed = connection.close(py, within);
        cell.lock().take_if(|it| Arc::ptr_eq(it, &connection));
        runtime::without_gil(|| drop(connection));
        closed
    }

    pub(super) fn connection(&self) -> Result<Arc<Connection>> {
        self.get()?.lock().clone().ok_or_else(not_open)
    }

    fn get(&self) -> Result<&Mutex<Option<Arc<Connection>>>> {
        Ok(self.0.get().ok_or_else(not_open)?.get()?)
    }

    /// Waits for a call. An interrupt is raised only once that has stopped.
    pub(super) fn run<T: Send + 'static, F: Work<T>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Call) -> F,
    ) -> PyResult<Result<T>> {
        self.run_on(py, None, work)
    }

    /// [`run`](Self::run) off the lead runtime, for a call that would hold up all others there.
    pub(super) fn run_on_pool<T: Send + 'static, F: Work<T>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Call) -> F,
    ) -> PyResult<Result<T>> {
        self.run_on(py, Some(runtime::handle()?), work)
    }

    fn run_on<T: Send + 'static, F: Work<T>>(
        &self,
        py: Python<'_>,
        home: Option<&Handle>,
        work: impl FnOnce(Call) -> F,
    ) -> PyResult<Result<T>> {
        let (home, (stop, call)) = match self.connection() {
            Ok(connection) => (home.unwrap_or(connection.home), connection.call(work)),
            Err(error) => return Ok(Err(error)),
        };
        // Spawned from inside the runtime, which then needs no waking.
        let mut task = None;
        let ended = runtime::lead(py, async { task.insert(home.spawn(call)).await });
        let ended = ended.inspect_err(|_| {
            stop.cancel();
            drop(task.map(|task| runtime::wait(py, task)));
        })?;
        Ok(ended.expect("a call catches its panics, and the runtime never shuts down"))
    }

    /// [`run`](Self::run) for a call that gives a number or a code.
    pub(super) fn number<F: Work<i64>>(
        &self,
        py: Python<'_>,
        name: &str,
        work: impl FnOnce(Call) -> F,
    ) -> PyResult<i64> {
        codes::number(py, name, self.run(py, work)?)
    }

    /// [`run`](Self::run) for a call that gives one of those for each key.
    pub(super) fn batch<F: Work<Vec<Result<i64>>>>(
        &self,
        py: Python<'_>,
        name: &str,
        keys: Keys,
        work: impl FnOnce(Call, Keys) -> F,
    ) -> Numbers {
        let results = self.run(py, |call| work(call, keys.clone()))?;
        codes::numbers(py, name, &keys, results)
    }
}

impl Drop for ConnectionCell {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Err(interrupt) = self.close(py, None) {
                interrupt.write_unraisable(py, None);
            }
        });
    }
}

fn not_open() -> Error {
    invalid("the store is not set up, or has been closed")
}
