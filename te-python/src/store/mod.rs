//! `kvferry.store`. The class with Mooncake's signatures is in Python, over the few calls here.

mod allocation;
mod arguments;
mod background;
mod codes;
mod connection;
mod context;
mod direct;
mod host_memory;
mod host_node;
mod metrics;
mod mounts;
pub(crate) mod name_claim;
mod naming;
mod put_sessions;
mod ranged;
mod replicas;
mod segment_name;
mod staged;
#[allow(unsafe_code)]
mod staging;
#[allow(unsafe_code)]
mod values;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyBytes};
use store_client::{RemoveOptions, Result};
use tokio::runtime::Handle;

pub(crate) use self::connection::close_all;
use self::{
    allocation::Allocation,
    arguments::{Keys, PutSettings, Ranges},
    codes::{PerKey, invalid},
    connection::{Call, Connection, Settings},
    values::{Part, Value},
};
use crate::{logging, process::ProcessBound, runtime};

/// How long a health check waits for the master.
const HEALTH_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Store>()?;
    module.add_class::<Allocation>()?;
    mounts::register(module)?;
    replicas::register(module)?;
    module.add_class::<Value>()?;
    module.add("Exporter", values::exporter(module.py())?)?;
    module.add_class::<context::AsyncGetContext>()?;
    module.add_class::<context::GetQueue>()?;
    module.add_class::<host_memory::MooncakeHostMemAllocator>()?;
    module.add_function(wrap_pyfunction!(host_memory::get_alloc_func_addr, module)?)?;
    module.add_function(wrap_pyfunction!(host_memory::get_free_func_addr, module)?)?;
    module.add_function(wrap_pyfunction!(host_memory::bind_to_numa_node, module)?)
}

/// What is behind a `MooncakeDistributedStore`. It belongs to the process that first opens it.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Debug, Default)]
struct Store(OnceLock<ProcessBound<Slot>>);

type Slot = Mutex<Option<Arc<Connection>>>;

#[pymethods]
impl Store {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn open(&self, py: Python<'_>, settings: Settings) -> PyResult<i64> {
        let refuse = |error| codes::number(py, "setup", Err(error));
        let taken = || invalid("the store is set up already; close it first");
        let slot = self.0.get_or_init(|| ProcessBound::new(Slot::default()));
        let slot = match slot.get() {
            Ok(slot) => slot,
            Err(error) => return refuse(error.into()),
        };
        if slot.lock().is_some() {
            return refuse(taken());
        }
        let connection = match Connection::open(py, &settings)? {
            Ok(connection) => connection,
            Err((code, cause)) => return logging::failed(py, "setup", code, cause),
        };
        // Another thread may have set it up meanwhile.
        if Arc::ptr_eq(slot.lock().get_or_insert(connection.clone()), &connection) {
            return Ok(0);
        }
        connection.close(py, None)?;
        refuse(taken())
    }

    fn close(&self, py: Python<'_>, hand_over_timeout: Option<Duration>) -> PyResult<()> {
        let (Ok(slot), Ok(connection)) = (self.slot(), self.connection()) else {
            return Ok(());
        };
        // It stays in the slot until then, so that a second close waits too.
        let closed = connection.close(py, hand_over_timeout);
        slot.lock().take_if(|it| Arc::ptr_eq(it, &connection));
        runtime::without_gil(|| drop(connection));
        closed
    }

    fn health(&self, py: Python<'_>) -> PyResult<i32> {
        let asked = self.run(py, |call| async move {
            Ok(metrics::has_master(call.client().clone()).await)
        })?;
        Ok(asked.map_or(1, |has_answered| if has_answered { 0 } else { 2 }))
    }

    fn name(&self) -> String {
        let name = |it: Arc<Connection>| it.segment.given.clone();
        self.connection().map(name).unwrap_or_default()
    }

    fn queue_pairs(&self, py: Python<'_>) -> PyResult<i64> {
        let count = self.run(py, |call| async move { Ok(call.client().queue_pairs()) })?;
        codes::number(py, "get_total_qp_num", count.map(|count| count as i64))
    }

    fn register(&self, py: Python<'_>, addr: u64, len: usize) -> PyResult<i64> {
        match self.connection() {
            Ok(connection) => connection.register(py, addr, len),
            Err(error) => codes::number(py, "register_buffer", Err(error)),
        }
    }

    fn unregister(&self, py: Python<'_>, addr: u64) -> PyResult<i64> {
        match self.connection() {
            Ok(connection) => connection.unregister(py, addr),
            Err(error) => codes::number(py, "unregister_buffer", Err(error)),
        }
    }

    /// How many bytes are registered from `addr` on, in one region.
    fn registered_bytes(&self, addr: u64) -> Option<usize> {
        self.connection().ok()?.node.registered_bytes(addr)
    }

    /// `local_buffer_size`, while the store is set up.
    fn staging_bytes(&self) -> Option<usize> {
        Some(self.connection().ok()?.staging.capacity())
    }

    fn disk_reads(&self) -> u64 {
        self.connection().map_or(0, |it| it.client.disk_reads())
    }

    /// Zero, or the code of the first key that failed.
    fn put_values(
        &self,
        py: Python<'_>,
        keys: Keys,
        values: Vec<Vec<Part>>,
        how: PutSettings,
    ) -> PyResult<i64> {
        // The last reference stays here, where the GIL is.
        let values = Arc::new(values);
        let put = |call| staged::put(call, keys.clone(), values.clone(), how);
        match self.run_staged(py, put)? {
            Ok(results) => {
                let codes = codes::numbers(py, "put", &keys, Ok(results))?;
                Ok(codes.into_iter().find(|&code| code != 0).unwrap_or(0))
            }
            Err(error) => codes::number(py, "put", Err(error)),
        }
    }

    fn put_from(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<u64>,
        sizes: Vec<usize>,
        how: PutSettings,
    ) -> PyResult<Vec<i64>> {
        let put = |call, keys| direct::put(call, keys, Ranges::One(addrs, sizes), how);
        self.batch(py, "put", keys, put)
    }

    fn put_from_pieces(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<Vec<u64>>,
        sizes: Vec<Vec<usize>>,
        how: PutSettings,
    ) -> PyResult<Vec<i64>> {
        let put = |call, keys| direct::put(call, keys, Ranges::Many(addrs, sizes), how);
        self.batch(py, "put", keys, put)
    }

    fn get_bytes<'py>(&self, py: Python<'py>, keys: Keys) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let values = self.run_staged(py, |call| staged::get(call, keys.clone()))?;
        let show = |value: Result<Vec<u8>, _>| PyBytes::new(py, &value.unwrap_or_default());
        codes::convert(py, "get", &keys, values, show)
    }

    fn get_handles(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<Option<Value>>> {
        let values = self.run_staged(py, |call| staged::get(call, keys.clone()))?;
        codes::convert(py, "get", &keys, values, |value| value.ok().map(Into::into))
    }

    fn get_into(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<u64>,
        sizes: Vec<usize>,
    ) -> PyResult<Vec<i64>> {
        let get = |call, keys| direct::get(call, keys, Ranges::One(addrs, sizes));
        self.batch(py, "get", keys, get)
    }

    fn get_into_pieces(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<Vec<u64>>,
        sizes: Vec<Vec<usize>>,
    ) -> PyResult<Vec<i64>> {
        let get = |call, keys| direct::get(call, keys, Ranges::Many(addrs, sizes));
        self.batch(py, "get", keys, get)
    }

    /// Each of `ranges` is an address, a size, and an offset in the value of the key beside it.
    fn get_ranges(
        &self,
        py: Python<'_>,
        keys: Keys,
        ranges: Vec<(u64, usize, usize)>,
    ) -> PyResult<Vec<i64>> {
        let get = |call, keys| ranged::get(call, keys, ranges);
        self.batch(py, "a ranged get", keys, get)
    }

    fn begin_reads(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        self.batch(py, "starting a session", keys, ranged::start)
    }

    fn read_ranges(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<Vec<u64>>,
        sizes: Vec<Vec<usize>>,
        offsets: Vec<Vec<usize>>,
    ) -> PyResult<Vec<i64>> {
        let read = |call, keys| ranged::read(call, keys, addrs, sizes, offsets);
        self.batch(py, "a ranged get", keys, read)
    }

    fn end_reads(&self, py: Python<'_>, keys: Keys) -> PyResult<i64> {
        let ended = self.connection().map(|it| it.sessions.end(&keys));
        codes::number(py, "ending a session", ended.map(|()| 0))
    }

    fn begin_puts(
        &self,
        py: Python<'_>,
        keys: Keys,
        sizes: Vec<usize>,
        how: PutSettings,
    ) -> PyResult<Vec<i64>> {
        let start = |call, keys| put_sessions::start(call, keys, sizes, how);
        self.batch(py, "starting a put session", keys, start)
    }

    fn write_ranges(
        &self,
        py: Python<'_>,
        keys: Keys,
        addrs: Vec<Vec<u64>>,
        sizes: Vec<Vec<usize>>,
        offsets: Vec<Vec<usize>>,
    ) -> PyResult<Vec<i64>> {
        let write = |call, keys| put_sessions::write(call, keys, addrs, sizes, offsets);
        self.batch(py, "a ranged put", keys, write)
    }

    fn end_puts(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        self.batch(py, "ending a put session", keys, put_sessions::end)
    }

    fn revoke_puts(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        let revoked = py.detach(|| Ok(self.connection()?.put_sessions.revoke(&keys)));
        codes::numbers(py, "revoking a put session", &keys, revoked)
    }

    fn exists(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        self.batch(py, "is_exist", keys, |call, keys| async move {
            each(call.client().batch_exists(&keys.to_vec()).await, i64::from)
        })
    }

    fn probe(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        self.batch(py, "batch_probe_key", keys, |call, keys| async move {
            each(call.client().batch_probe(&keys.to_vec()).await, i64::from)
        })
    }

    fn leading_hits(&self, py: Python<'_>, keys: Keys) -> PyResult<i64> {
        let hits = self.run(py, |call| async move {
            Ok(call.client().leading_hits(&keys.to_vec()).await? as i64)
        })?;
        codes::number(py, "count_leading_hits", hits)
    }

    fn sizes(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<i64>> {
        self.batch(py, "get_size", keys, |call, keys| async move {
            each(call.client().batch_stat(&keys.to_vec()).await, |it| {
                it.len as i64
            })
        })
    }

    fn remove(&self, py: Python<'_>, keys: Keys, force: bool) -> PyResult<Vec<i64>> {
        let options = RemoveOptions::default().force(force);
        self.batch(py, "remove", keys, |call, keys| async move {
            let removed = call.client().batch_remove(&keys.to_vec(), &options).await;
            each(removed, |()| 0)
        })
    }

    fn remove_matching(&self, py: Python<'_>, pattern: String, force: bool) -> PyResult<i64> {
        let options = RemoveOptions::default().force(force);
        let removed = self.run(py, |call| async move {
            Ok(call.client().remove_matching(&pattern, &options).await? as i64)
        })?;
        codes::number(py, "remove_by_regex", removed)
    }

    fn remove_all(&self, py: Python<'_>, force: bool) -> PyResult<i64> {
        let options = RemoveOptions::default().force(force);
        let removed = self.run(py, |call| async move {
            Ok(call.client().remove_all(&options).await? as i64)
        })?;
        codes::number(py, "remove_all", removed)
    }
}

impl Store {
    fn slot(&self) -> Result<&Slot> {
        Ok(self.0.get().ok_or_else(not_open)?.get()?)
    }

    fn connection(&self) -> Result<Arc<Connection>> {
        self.slot()?.lock().clone().ok_or_else(not_open)
    }

    /// Waits for a call. An interrupt is raised only once that has stopped.
    fn run<T, F>(&self, py: Python<'_>, work: impl FnOnce(Call) -> F) -> PyResult<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.run_on(py, None, work)
    }

    /// [`run`](Self::run) for a call that copies values, and would hold up all others on the lead.
    fn run_staged<T, F>(&self, py: Python<'_>, work: impl FnOnce(Call) -> F) -> PyResult<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.run_on(py, Some(runtime::handle()?), work)
    }

    fn run_on<T, F>(
        &self,
        py: Python<'_>,
        home: Option<&Handle>,
        work: impl FnOnce(Call) -> F,
    ) -> PyResult<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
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

    /// [`run`](Self::run) for a call that gives a number for each key.
    fn batch<F>(
        &self,
        py: Python<'_>,
        name: &str,
        keys: Keys,
        work: impl FnOnce(Call, Keys) -> F,
    ) -> PyResult<Vec<i64>>
    where
        F: Future<Output = PerKey<i64>> + Send + 'static,
    {
        let results = self.run(py, |call| work(call, keys.clone()))?;
        codes::numbers(py, name, &keys, results)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Err(interrupt) = self.close(py, None) {
                interrupt.write_unraisable(py, None);
            }
        });
    }
}

fn each<T>(results: Vec<Result<T>>, number: fn(T) -> i64) -> PerKey<i64> {
    Ok(results.into_iter().map(|it| it.map(number)).collect())
}

fn not_open() -> store_client::Error {
    invalid("the store is not set up, or has been closed")
}
