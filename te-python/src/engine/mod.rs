//! `kvferry.engine`: Mooncake's `TransferEngine`.

mod batches;
mod calls;
mod types;

use std::sync::{Arc, OnceLock};

use pyo3::{prelude::*, types::PyBytes};
use transfer_engine::{Access, Operation, Result, TransferError};

use self::{
    calls::{Failure, Pieces, State},
    types::{TransferNotify, TransferOpcode},
};
use crate::{logging, node::Node, process::ProcessBound, runtime};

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
    fn call<T: std::fmt::Display>(
        &self,
        py: Python<'_>,
        name: &str,
        code: fn(&transfer_engine::Error) -> T,
        work: impl FnOnce(&State) -> Result<T, Failure>,
    ) -> PyResult<T> {
        match self.state().map_err(Failure::from).and_then(work) {
            Ok(value) => Ok(value),
            Err(Failure::Raised(exception)) => Err(exception),
            Err(Failure::Local(error)) => logging::failed(py, name, code(&error), error),
            Err(Failure::WithPeer(peer, error)) => {
                logging::failed(py, name, code(&error), format_args!("{peer:?}: {error}"))
            }
        }
    }

    fn transfer(
        &self,
        py: Python<'_>,
        name: &str,
        pieces: Pieces<'_>,
        operation: Operation,
        notify: Option<&TransferNotify>,
    ) -> PyResult<i32> {
        self.call(py, name, failure, |state| {
            state.transfer(py, &pieces, operation, notify).map(|()| 0)
        })
    }

    fn submit(
        &self,
        py: Python<'_>,
        name: &str,
        pieces: Pieces<'_>,
        operation: Operation,
    ) -> PyResult<u64> {
        self.call(py, name, zero, |state| state.submit(py, &pieces, operation))
    }
}

// The signatures are Mooncake's. `location` is found from the address, and `transport_hint` has
// no meaning in Mooncake's engine either.
#[expect(clippy::too_many_arguments, unused_variables)]
#[pymethods]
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
        let devices = device_name.unwrap_or_default();
        let config = Node::configure(py, local_hostname, metadata_server, protocol, devices)?;
        match runtime::block_on(py, async { Node::start(config?).await })? {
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
        self.call(py, "get_rpc_port", failure, |state| {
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
        py.detach(|| calls::topology(device_name.unwrap_or_default()))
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
        self.call(py, "allocate_managed_buffer", zero, |state| {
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
        self.call(py, "write_bytes_to_buffer", failure, |state| {
            py.detach(|| state.copy_in(addr, data.as_slice(), length))?;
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
        let bytes = match py.detach(|| self.state()?.copy_out(addr, length)) {
            Ok(bytes) => bytes,
            Err(error) => {
                logging::failed(py, "read_bytes_from_buffer", "no bytes", error)?;
                Vec::new()
            }
        };
        Ok(PyBytes::new(py, &bytes))
    }

    /// The address of the oldest range that the peer offers, or 0.
    #[pyo3(signature = (segment_name, /))]
    fn get_first_buffer_address(&self, py: Python<'_>, segment_name: &str) -> PyResult<u64> {
        self.call(py, "get_first_buffer_address", zero, |state| {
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
            Err(error) => {
                logging::failed(py, "get_notifies", "nothing", error)?;
                Vec::new()
            }
        };
        Ok(notifies.into_iter().map(Into::into).collect())
    }

    /// Writes to a peer. Returns 0 once the bytes are in its memory, or -1.
    #[pyo3(signature = (target_hostname, buffer, peer_buffer_address, length, transport_hint=""))]
    fn transfer_sync_write(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffer: u64,
        peer_buffer_address: u64,
        length: usize,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::one(target_hostname, &buffer, &peer_buffer_address, &length);
        self.transfer(py, "transfer_sync_write", pieces, Operation::Write, None)
    }

    /// Reads from a peer. Returns 0 or -1.
    #[pyo3(signature = (target_hostname, buffer, peer_buffer_address, length, transport_hint=""))]
    fn transfer_sync_read(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffer: u64,
        peer_buffer_address: u64,
        length: usize,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::one(target_hostname, &buffer, &peer_buffer_address, &length);
        self.transfer(py, "transfer_sync_read", pieces, Operation::Read, None)
    }

    /// Reads or writes, and then sends `notify`. Returns 0 if both worked, or -1.
    #[pyo3(signature = (
        target_hostname, buffer, peer_buffer_address, length, opcode, notify=None, transport_hint=""
    ))]
    fn transfer_sync(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffer: u64,
        peer_buffer_address: u64,
        length: usize,
        opcode: TransferOpcode,
        notify: Option<TransferNotify>,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::one(target_hostname, &buffer, &peer_buffer_address, &length);
        self.transfer(py, "transfer_sync", pieces, opcode.into(), notify.as_ref())
    }

    /// `transfer_sync_write` for many ranges, in no particular order.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""
    ))]
    fn batch_transfer_sync_write(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.transfer(
            py,
            "batch_transfer_sync_write",
            pieces,
            Operation::Write,
            None,
        )
    }

    /// `transfer_sync_read` for many ranges, in no particular order.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""
    ))]
    fn batch_transfer_sync_read(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.transfer(
            py,
            "batch_transfer_sync_read",
            pieces,
            Operation::Read,
            None,
        )
    }

    /// `transfer_sync` for many ranges, in no particular order.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, opcode, notify=None, transport_hint=""
    ))]
    fn batch_transfer_sync(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        opcode: TransferOpcode,
        notify: Option<TransferNotify>,
        transport_hint: &str,
    ) -> PyResult<i32> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.transfer(
            py,
            "batch_transfer_sync",
            pieces,
            opcode.into(),
            notify.as_ref(),
        )
    }

    /// Starts a write. Returns a batch id, or 0.
    #[pyo3(signature = (target_hostname, buffer, peer_buffer_address, length, transport_hint=""))]
    fn transfer_submit_write(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffer: u64,
        peer_buffer_address: u64,
        length: usize,
        transport_hint: &str,
    ) -> PyResult<u64> {
        let pieces = Pieces::one(target_hostname, &buffer, &peer_buffer_address, &length);
        self.submit(py, "transfer_submit_write", pieces, Operation::Write)
    }

    /// Starts writes. Returns a batch id, or 0.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""
    ))]
    fn batch_transfer_async_write(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        transport_hint: &str,
    ) -> PyResult<u64> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.submit(py, "batch_transfer_async_write", pieces, Operation::Write)
    }

    /// Starts reads. Returns a batch id, or 0.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""
    ))]
    fn batch_transfer_async_read(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        transport_hint: &str,
    ) -> PyResult<u64> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.submit(py, "batch_transfer_async_read", pieces, Operation::Read)
    }

    /// Starts reads or writes. Returns a batch id, or 0.
    #[pyo3(signature = (
        target_hostname, buffers, peer_buffer_addresses, lengths, opcode, transport_hint=""
    ))]
    fn batch_transfer_async(
        &self,
        py: Python<'_>,
        target_hostname: &str,
        buffers: Vec<u64>,
        peer_buffer_addresses: Vec<u64>,
        lengths: Vec<usize>,
        opcode: TransferOpcode,
        transport_hint: &str,
    ) -> PyResult<u64> {
        let pieces = Pieces::many(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
        self.submit(py, "batch_transfer_async", pieces, opcode.into())
    }

    /// Waits for the batches, and frees their ids. Returns 0 if all succeeded, or -1.
    #[pyo3(signature = (batch_ids, /))]
    fn get_batch_transfer_status(&self, py: Python<'_>, batch_ids: Vec<u64>) -> PyResult<i32> {
        self.call(py, "get_batch_transfer_status", failure, |state| {
            state.collect(py, batch_ids).map(|()| 0)
        })
    }

    /// Returns 0 while the batch runs. Then it frees the id and returns 1 for success, -2 for a
    /// timeout, or -1.
    #[pyo3(signature = (batch_id, /))]
    fn transfer_check_status(&self, py: Python<'_>, batch_id: u64) -> PyResult<i32> {
        self.call(py, "transfer_check_status", types::status, |state| {
            state.collect_if_ready(py, batch_id).map(i32::from)
        })
    }
}

fn failure(_: &transfer_engine::Error) -> i32 {
    -1
}

fn zero(_: &transfer_engine::Error) -> u64 {
    0
}
