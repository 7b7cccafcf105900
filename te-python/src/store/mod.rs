//! `kvferry.store`. Its class in Python derives from [`Store`], and builds the other calls on these.

mod allocation;
mod arguments;
mod cell;
mod codes;
mod connection;
mod context;
mod host_memory;
mod mounts;
mod replicas;
mod transfers;
#[allow(unsafe_code)]
mod values;

use std::{sync::Arc, time::Duration};

use pyo3::{prelude::*, types::PyBytes};
use store_client::{RemoveOptions, Result};

pub(crate) use self::connection::close_all;
use self::{
    arguments::{Keys, Lists, PutSettings, Ranges},
    cell::Store,
    codes::{Numbers, each},
    connection::{Connection, Settings},
    context::AsyncGetContext,
    values::{Part, Value},
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Store>()?;
    module.add_class::<allocation::Allocation>()?;
    module.add_class::<Value>()?;
    module.add("Exporter", values::exporter(module.py())?)?;
    module.add_class::<AsyncGetContext>()?;
    module.add_class::<context::GetQueue>()?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    host_memory::register(module)?;
    mounts::register(module)?;
    replicas::register(module)
}

#[pyfunction]
fn parse_size(text: &str) -> Option<i64> {
    store_donor::mooncake::parse_size(text)?.try_into().ok()
}

#[pymethods]
impl Store {
    /// The arguments are for a subclass's `__init__`.
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyAny>>) -> Self {
        Self(Arc::default())
    }

    fn _open(&self, py: Python<'_>, settings: Settings) -> PyResult<i64> {
        self.0.open(py, settings)
    }

    fn _close(&self, py: Python<'_>, hand_over_timeout: Option<Duration>) -> PyResult<()> {
        self.0.close(py, hand_over_timeout)
    }

    /// 0 if the master answers, 1 before `setup` or after `close`, and otherwise 2.
    fn health_check(&self, py: Python<'_>) -> PyResult<i32> {
        let asked = (self.0).run(py, |call| async move { Ok(call.store.is_healthy().await) })?;
        Ok(asked.map_or(1, |has_answered| if has_answered { 0 } else { 2 }))
    }

    /// The name of this client's segment, for `ReplicateConfig.preferred_segment`.
    fn get_hostname(&self) -> String {
        let name = |it: Arc<Connection>| it.store.name.given().to_owned();
        self.0.connection().map(name).unwrap_or_default()
    }

    /// How many RDMA queue pairs this client's engine holds.
    fn get_total_qp_num(&self, py: Python<'_>) -> PyResult<i64> {
        self.0.number(py, "get_total_qp_num", |call| async move {
            Ok(call.client().queue_pairs() as i64)
        })
    }

    /// How many values its gets have had loaded from a donor's disk since `setup`.
    fn get_offload_rpc_read_count(&self) -> u64 {
        (self.0.connection()).map_or(0, |it| it.client().disk_reads())
    }

    /// Lets RDMA reach host or GPU memory. Peers get no access to it.
    fn register_buffer(&self, py: Python<'_>, buffer_ptr: u64, size: usize) -> PyResult<i64> {
        match self.0.connection() {
            Ok(connection) => connection.register(py, buffer_ptr, size),
            Err(error) => codes::number(py, "register_buffer", Err(error)),
        }
    }

    /// Undoes the `register_buffer` that was given this address.
    fn unregister_buffer(&self, py: Python<'_>, buffer_ptr: u64) -> PyResult<i64> {
        match self.0.connection() {
            Ok(connection) => connection.unregister(py, buffer_ptr),
            Err(error) => codes::number(py, "unregister_buffer", Err(error)),
        }
    }

    /// How many bytes are registered from `addr` on, in one region.
    fn _registered_bytes(&self, addr: u64) -> Option<usize> {
        self.0.connection().ok()?.node.registered_bytes(addr)
    }

    /// `local_buffer_size`, while the store is set up.
    fn _staging_bytes(&self) -> Option<usize> {
        Some(self.0.connection().ok()?.store.staging.capacity())
    }

    /// Zero, or the code of the first key that failed.
    fn _put_values(
        &self,
        py: Python<'_>,
        keys: Keys,
        values: Lists<Part>,
        how: PutSettings,
    ) -> PyResult<i64> {
        // The last reference stays here, where the GIL is.
        let values = Arc::new(values);
        let put = |call| transfers::put_values(call, keys.clone(), values.clone(), how);
        match self.0.run_on_pool(py, put)? {
            Ok(results) => {
                let codes = codes::numbers(py, "put", &keys, Ok(results))?;
                Ok(codes.into_iter().find(|&code| code != 0).unwrap_or(0))
            }
            Err(error) => codes::number(py, "put", Err(error)),
        }
    }

    fn _put_from(
        &self,
        py: Python<'_>,
        keys: Keys,
        ranges: (Vec<u64>, Vec<usize>),
        how: PutSettings,
    ) -> Numbers {
        let put = |call, keys| transfers::put(call, keys, Ranges::One(ranges.0, ranges.1), how);
        self.0.batch(py, "put", keys, put)
    }

    fn _put_from_pieces(
        &self,
        py: Python<'_>,
        keys: Keys,
        ranges: (Lists<u64>, Lists<usize>),
        how: PutSettings,
    ) -> Numbers {
        let put = |call, keys| transfers::put(call, keys, Ranges::Many(ranges.0, ranges.1), how);
        self.0.batch(py, "put", keys, put)
    }

    /// `get` for each key.
    #[pyo3(signature = (keys, /))]
    fn get_batch<'py>(&self, py: Python<'py>, keys: Keys) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let values = (self.0).run_on_pool(py, |call| transfers::get_values(call, keys.clone()))?;
        let show = |value: Result<Vec<u8>, _>| PyBytes::new(py, &value.unwrap_or_default());
        codes::convert(py, "get", &keys, values, show)
    }

    fn _get_values(&self, py: Python<'_>, keys: Keys) -> PyResult<Vec<Option<Value>>> {
        let values = (self.0).run_on_pool(py, |call| transfers::get_values(call, keys.clone()))?;
        codes::convert(py, "get", &keys, values, |value| value.ok().map(Into::into))
    }

    /// `get_into` for each key.
    fn batch_get_into(
        &self,
        py: Python<'_>,
        keys: Keys,
        buffer_ptrs: Vec<u64>,
        sizes: Vec<usize>,
    ) -> Numbers {
        let get = |call, keys| transfers::get(call, keys, Ranges::One(buffer_ptrs, sizes));
        self.0.batch(py, "get", keys, get)
    }

    /// Spreads each value over its key's buffers. The nearest copy is always preferred.
    #[pyo3(signature = (keys, all_buffer_ptrs, all_sizes, prefer_alloc_in_same_node=None))]
    fn batch_get_into_multi_buffers(
        &self,
        py: Python<'_>,
        keys: Keys,
        all_buffer_ptrs: Lists<u64>,
        all_sizes: Lists<usize>,
        #[expect(unused_variables)] prefer_alloc_in_same_node: Option<&Bound<'_, PyAny>>,
    ) -> Numbers {
        let get = |call, keys| transfers::get(call, keys, Ranges::Many(all_buffer_ptrs, all_sizes));
        self.0.batch(py, "get", keys, get)
    }

    /// A context that runs up to `max_concurrency` batch gets in the background.
    ///
    /// Raises RuntimeError before `setup` or after `close`.
    fn create_async_context(&self, max_concurrency: isize) -> PyResult<AsyncGetContext> {
        AsyncGetContext::new(self.0.clone(), max_concurrency)
    }

    /// Each of `ranges` is an address, a size, and an offset in the value of the key beside it.
    fn _get_ranges(&self, py: Python<'_>, keys: Keys, ranges: Vec<(u64, usize, usize)>) -> Numbers {
        let get = |call, keys| transfers::get_ranges(call, keys, ranges);
        self.0.batch(py, "a ranged get", keys, get)
    }

    /// Ties later ranged reads of each key to the value that it has now. Returns 0 or a code.
    fn batch_get_session_start(&self, py: Python<'_>, keys: Keys) -> Numbers {
        (self.0).batch(py, "starting a session", keys, |call, keys| async move {
            each(call.reads.add(&keys.to_vec()).await, |_| 0)
        })
    }

    /// Fills each buffer from its offset in the value. Returns the bytes read or a code.
    fn batch_get_into_multi_buffer_ranges(
        &self,
        py: Python<'_>,
        keys: Keys,
        all_buffer_ptrs: Lists<u64>,
        all_sizes: Lists<usize>,
        all_src_offsets: Lists<usize>,
    ) -> Numbers {
        let ranges = (all_buffer_ptrs, all_sizes, all_src_offsets);
        let read = |call, keys| transfers::read_ranges(call, keys, ranges);
        self.0.batch(py, "a ranged get", keys, read)
    }

    /// Ends the keys' ranged reads.
    fn batch_get_session_end(&self, py: Python<'_>, keys: Keys) -> PyResult<i64> {
        let ended = (self.0.connection()).map(|it| it.reads.remove(&keys.to_vec()));
        codes::number(py, "ending a session", ended.map(|()| 0))
    }

    /// Begins a value of zeros for each key. Returns 0, -705 if it has a value, or a code.
    #[pyo3(signature = (keys, sizes, config=None))]
    fn batch_put_session_start(
        &self,
        py: Python<'_>,
        keys: Keys,
        sizes: Vec<usize>,
        config: Option<arguments::ReplicateConfig>,
    ) -> Numbers {
        let begin =
            |call, keys| transfers::begin_puts(call, keys, sizes, PutSettings(config, false));
        self.0.batch(py, "starting a put session", keys, begin)
    }

    /// Copies each buffer to its offset in the value. Returns the bytes written or a code.
    fn batch_put_from_multi_buffer_ranges(
        &self,
        py: Python<'_>,
        keys: Keys,
        all_buffer_ptrs: Lists<u64>,
        all_sizes: Lists<usize>,
        all_dst_offsets: Lists<usize>,
    ) -> Numbers {
        let ranges = (all_buffer_ptrs, all_sizes, all_dst_offsets);
        let write = |call, keys| transfers::write_ranges(call, keys, ranges);
        self.0.batch(py, "a ranged put", keys, write)
    }

    /// Stores each key's value as `put` does, and ends its session whatever comes of that.
    fn batch_put_session_end(&self, py: Python<'_>, keys: Keys) -> Numbers {
        (self.0).batch(py, "ending a put session", keys, |call, keys| async move {
            each(call.puts.end(&keys.to_vec()).await, |_| 0)
        })
    }

    /// Ends each key's session, and stores nothing.
    fn batch_put_session_revoke(&self, py: Python<'_>, keys: Keys) -> Numbers {
        let revoked = py.detach(|| each(self.0.connection()?.puts.revoke(&keys.to_vec()), |()| 0));
        codes::numbers(py, "revoking a put session", &keys, revoked)
    }

    /// `is_exist` for each key.
    fn batch_is_exist(&self, py: Python<'_>, keys: Keys) -> Numbers {
        self.0.batch(py, "is_exist", keys, |call, keys| async move {
            each(call.client().batch_exists(&keys.to_vec()).await, i64::from)
        })
    }

    /// `batch_is_exist` without the leases.
    fn batch_probe_key(&self, py: Python<'_>, keys: Keys) -> Numbers {
        (self.0).batch(py, "batch_probe_key", keys, |call, keys| async move {
            each(call.client().batch_probe(&keys.to_vec()).await, i64::from)
        })
    }

    /// How many keys come before the first that has no value, or a code. Leases only those.
    fn count_leading_hits(&self, py: Python<'_>, keys: Keys) -> PyResult<i64> {
        self.0.number(py, "count_leading_hits", |call| async move {
            Ok(call.client().leading_hits(&keys.to_vec()).await? as i64)
        })
    }

    fn _sizes(&self, py: Python<'_>, keys: Keys) -> Numbers {
        self.0.batch(py, "get_size", keys, |call, keys| async move {
            let stats = call.client().batch_stat(&keys.to_vec()).await;
            each(stats, |it| it.len as i64)
        })
    }

    fn _remove(&self, py: Python<'_>, keys: Keys, force: bool) -> Numbers {
        let options = RemoveOptions::default().force(force);
        self.0.batch(py, "remove", keys, |call, keys| async move {
            let removed = call.client().batch_remove(&keys.to_vec(), &options).await;
            each(removed, |()| 0)
        })
    }

    fn _remove_matching(&self, py: Python<'_>, pattern: String, force: bool) -> PyResult<i64> {
        let options = RemoveOptions::default().force(force);
        self.0.number(py, "remove_by_regex", |call| async move {
            Ok(call.client().remove_matching(&pattern, &options).await? as i64)
        })
    }

    fn _remove_all(&self, py: Python<'_>, force: bool) -> PyResult<i64> {
        let options = RemoveOptions::default().force(force);
        self.0.number(py, "remove_all", |call| async move {
            Ok(call.client().remove_all(&options).await? as i64)
        })
    }
}
