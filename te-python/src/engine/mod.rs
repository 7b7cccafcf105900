//! `kvferry.engine`: Mooncake's `TransferEngine`.

mod calls;
mod transfers;
mod types;

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
};

use pyo3::{prelude::*, types::PyBytes};
use transfer_engine::{
    Access, Engine, EngineConfig, Error,
    Operation::{Read, Write},
    Result, TransferError,
};

use self::{
    calls::{Failure, Ranges, State},
    transfers::with_transfer_methods,
    types::{TransferNotify, TransferOpcode},
};
use crate::{logging, memory::Loan, node::Node, process_bound::ProcessBound, runtime};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<TransferEngine>()?;
    module.add_class::<TransferNotify>()?;
    module.add_class::<TransferOpcode>()
}

/// Reads and writes the registered memory of other processes, over RDMA or TCP.
#[pyclass(frozen, subclass, weakref, module = "kvferry.engine")]
#[derive(Debug, Default)]
pub(crate) struct TransferEngine(OnceLock<ProcessBound<State>>);

impl TransferEngine {
    /// The node, for a store to share.
    pub(crate) fn node(&self) -> Result<Arc<Node>> {
        Ok(self.state()?.node.clone())
    }

    fn state(&self) -> Result<&State, TransferError> {
        let reason = "the engine is not initialized; call initialize first";
        let state = self.0.get();
        (state.ok_or_else(|| TransferError::Invalid(reason.to_owned())))?.get()
    }

    /// Runs `work`. Its failure is logged, and becomes the value that `code` gives it.
    fn call<T: Display>(
        &self,
        py: Python<'_>,
        name: &str,
        code: fn(&Error) -> T,
        work: impl FnOnce(&State) -> Result<T, Failure>,
    ) -> PyResult<T> {
        match self.state().map_err(Failure::from).and_then(work) {
            Ok(value) => Ok(value),
            Err(Failure::Raised(exception)) => Err(exception),
            Err(ref failure @ (Failure::Local(ref error) | Failure::WithPeer(_, ref error))) => {
                logging::failed(py, name, code(error), failure)
            }
        }
    }
}

// The signatures are Mooncake's. `location` is found from the address.
with_transfer_methods!(
impl TransferEngine {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[classattr]
    #[pyo3(name = "TransferOpcode")]
    fn opcodes(py: Python<'_>) -> Bound<'_, pyo3::types::PyType> {
        py.get_type::<TransferOpcode>()
    }

    /// Starts the engine. Returns 0 or -1.
    #[pyo3(signature = (local_hostname, metadata_server, protocol, device_name, /))]
    fn initialize(
        &self,
        py: Python<'_>,
        local_hostname: &str,
        metadata_server: &str,
        protocol: &str,
        device_name: Option<&str>,
    ) -> PyResult<i32> {
        let refuse = || logging::failed(py, "initialize", -1, "the engine is initialized already");
        if self.0.get().is_some() {
            return refuse();
        }
        let log = logging::start(py)?;
        let started = runtime::block_on(py, async {
            log?;
            let mut config = EngineConfig::from_mooncake(local_hostname, metadata_server)?;
            config.set_mooncake_protocol(protocol)?;
            config.set_mooncake_devices(device_name.unwrap_or_default());
            Engine::start(config).await.map(Node::new)
        });
        match started? {
            Ok(node) => match self.0.set(ProcessBound::new(State::new(node))) {
                Ok(()) => Ok(0),
                Err(_) => refuse(),
            },
            Err(error) => logging::failed(py, "initialize", -1, error),
        }
    }

    /// `initialize`, with `metadata_type` as the scheme of a `metadata_server` that has none.
    #[pyo3(signature = (local_hostname, metadata_server, protocol, device_name, metadata_type, /))]
    fn initialize_ext(
        &self,
        py: Python<'_>,
        local_hostname: &str,
        metadata_server: &str,
        protocol: &str,
        device_name: Option<&str>,
        metadata_type: &str,
    ) -> PyResult<i32> {
        let (server, scheme) = (metadata_server.trim(), metadata_type.trim());
        let is_whole = server.contains("://") || server.eq_ignore_ascii_case("P2PHANDSHAKE");
        let server = match is_whole || scheme.is_empty() {
            true => server.to_owned(),
            false => format!("{scheme}://{server}"),
        };
        self.initialize(py, local_hostname, &server, protocol, device_name)
    }

    /// The peer port, or -1. With `P2PHANDSHAKE` the engine's name is `host:port`.
    fn get_rpc_port(&self, py: Python<'_>) -> PyResult<i32> {
        self.call(py, "get_rpc_port", |_| -1, |state| {
            Ok(state.node.engine().address().port().into())
        })
    }

    /// How many RDMA queue pairs the engine holds, draining ones included, or -1.
    fn get_total_qp_num(&self, py: Python<'_>) -> PyResult<i64> {
        let work = |state: &State| Ok(py.detach(|| state.node.engine().queue_pairs()) as i64);
        self.call(py, "get_total_qp_num", |_| -1, work)
    }

    /// The engine itself, which a store's `setup` accepts.
    fn get_engine(slf: Py<Self>) -> Py<Self> {
        slf
    }

    /// The NICs that suit each memory location, as JSON.
    #[pyo3(signature = (device_name=None))]
    fn get_local_topology(&self, py: Python<'_>, device_name: Option<&str>) -> String {
        let matrix = py.detach(|| transfer_engine::local_topology(device_name.unwrap_or_default()));
        serde_json::json!(matrix).to_string()
    }

    /// Offers host or GPU memory to peers. Returns 0, -7 for an overlap, or another negative code.
    /// `location` is ignored.
    #[pyo3(signature = (buffer_addr, capacity, location="*"))]
    fn register_memory(
        &self,
        py: Python<'_>,
        buffer_addr: u64,
        capacity: usize,
        location: &str,
    ) -> PyResult<i32> {
        self.call(py, "register_memory", types::code, |state| {
            (state.node).register(py, &[(buffer_addr, capacity)], Access::ReadWrite)??;
            Ok(0)
        })
    }

    /// `register_memory` for all the ranges, or for none.
    #[pyo3(signature = (buffer_addresses, capacities, location="*"))]
    fn batch_register_memory(
        &self,
        py: Python<'_>,
        buffer_addresses: Vec<u64>,
        capacities: Vec<usize>,
        location: &str,
    ) -> PyResult<i32> {
        self.call(py, "batch_register_memory", types::code, |state| {
            calls::check_lengths(&[buffer_addresses.len(), capacities.len()])?;
            let ranges: Vec<_> = buffer_addresses.into_iter().zip(capacities).collect();
            state.node.register(py, &ranges, Access::ReadWrite)??;
            Ok(0)
        })
    }

    /// Withdraws the range that starts at `addr`; no peer touches it afterwards. Returns 0, or -3
    /// if none starts there.
    #[pyo3(signature = (addr, /))]
    fn unregister_memory(&self, py: Python<'_>, addr: u64) -> PyResult<i32> {
        self.call(py, "unregister_memory", types::code, |state| {
            state.unregister(py, &[addr]).map(|()| 0)
        })
    }

    /// `unregister_memory` for each address. Returns 0 or the first error.
    #[pyo3(signature = (addrs, /))]
    fn batch_unregister_memory(&self, py: Python<'_>, addrs: Vec<u64>) -> PyResult<i32> {
        self.call(py, "batch_unregister_memory", types::code, |state| {
            state.unregister(py, &addrs).map(|()| 0)
        })
    }

    /// Allocates and registers zeroed host memory. Returns its address, or 0.
    #[pyo3(signature = (length, /))]
    fn allocate_managed_buffer(&self, py: Python<'_>, length: usize) -> PyResult<u64> {
        self.call(py, "allocate_managed_buffer", |_| 0, |state| {
            state.allocate(py, length)
        })
    }

    /// Frees what `allocate_managed_buffer` gave. Returns 0, or -3 for any other address.
    #[pyo3(signature = (addr, length, /))]
    fn free_managed_buffer(&self, py: Python<'_>, addr: u64, length: usize) -> PyResult<i32> {
        self.call(py, "free_managed_buffer", types::code, |state| {
            state.free(py, addr).map(|()| 0)
        })
    }

    /// Copies the first `length` bytes of `data` to local memory. Returns 0 or -1.
    #[pyo3(signature = (addr, data, length, /))]
    fn write_bytes_to_buffer(
        &self,
        py: Python<'_>,
        addr: u64,
        data: types::Bytes,
        length: usize,
    ) -> PyResult<i32> {
        self.call(py, "write_bytes_to_buffer", |_| -1, |state| {
            let data = data.as_slice();
            let short =
                || calls::invalid(format!("the data has {} bytes, not {length}", data.len()));
            let data = data.get(..length).ok_or_else(short)?;
            let buffer = || state.node.buffer(&Loan::new(), addr, length);
            py.detach(|| buffer()?.copy_in(0, data))?;
            Ok(0)
        })
    }

    /// A copy of local memory, or no bytes after a failure.
    #[pyo3(signature = (addr, length, /))]
    fn read_bytes_from_buffer<'py>(
        &self,
        py: Python<'py>,
        addr: u64,
        length: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let buffer = || self.state()?.node.buffer(&Loan::new(), addr, length);
        let bytes = py.detach(|| buffer()?.to_vec()).or_else(|error| {
            logging::failed(py, "read_bytes_from_buffer", "no bytes", error).map(|_| Vec::new())
        })?;
        Ok(PyBytes::new(py, &bytes))
    }

    /// The address of the oldest range that the peer offers, or 0.
    #[pyo3(signature = (segment_name, /))]
    fn get_first_buffer_address(&self, py: Python<'_>, segment_name: &str) -> PyResult<u64> {
        self.call(py, "get_first_buffer_address", |_| 0, |state| {
            runtime::block_on(py, state.first_address(segment_name))?
        })
    }

    /// Returns 0 if the peer answers, or a negative code.
    fn send_probe(&self, py: Python<'_>, peer_server_name: &str) -> PyResult<i32> {
        self.call(py, "send_probe", types::code, |state| {
            runtime::block_on(py, state.probe(peer_server_name))?.map(|()| 0)
        })
    }

    /// Takes the notifies that have come, oldest first.
    fn get_notifies(&self, py: Python<'_>) -> PyResult<Vec<TransferNotify>> {
        let notifies = match self.state() {
            Ok(state) => state.node.engine().take_notifies(),
            Err(error) => logging::failed(py, "get_notifies", "nothing", error).map(|_| vec![])?,
        };
        Ok(notifies.into_iter().map(Into::into).collect())
    }

    /// Waits for the batches, and frees their ids. Returns 0 if all succeeded, or -1.
    #[pyo3(signature = (batch_ids, /))]
    fn get_batch_transfer_status(&self, py: Python<'_>, batch_ids: Vec<u64>) -> PyResult<i32> {
        self.call(py, "get_batch_transfer_status", |_| -1, |state| {
            state.collect(py, batch_ids).map(|()| 0)
        })
    }

    /// Returns 0 while the batch runs. Then it frees the id and returns 1 for success, -2 for a
    /// timeout, or -1.
    #[pyo3(signature = (batch_id, /))]
    fn transfer_check_status(&self, py: Python<'_>, batch_id: u64) -> PyResult<i32> {
        let check = |state: &State| match state.transfers.is_pending(batch_id) {
            true => Ok(0),
            false => state.collect(py, vec![batch_id]).map(|()| 1),
        };
        self.call(py, "transfer_check_status", types::status, check)
    }
}
);
