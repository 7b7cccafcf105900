//! Host memory for a framework's pool, and the NUMA node that it comes from.

use std::{cell::Cell, collections::BTreeMap};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::Level;
use transfer_engine::{Access, Buffer, Memory, TransferError};
use transport_core::Topology;

use crate::{logging, process::PerProcess};

/// Not the allocator's, since callers keep the memory and drop the allocator.
static ALLOCATIONS: PerProcess<Mutex<BTreeMap<u64, Buffer>>> = PerProcess::new();

thread_local! {
    static BOUND_NODE: Cell<Option<u32>> = const { Cell::new(None) };
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<MooncakeHostMemAllocator>()?;
    module.add_function(wrap_pyfunction!(get_alloc_func_addr, module)?)?;
    module.add_function(wrap_pyfunction!(get_free_func_addr, module)?)?;
    module.add_function(wrap_pyfunction!(bind_to_numa_node, module)?)
}

/// Allocates zeroed host memory, in huge pages where the kernel grants them.
#[pyclass(frozen, subclass, module = "kvferry.store")]
#[derive(Debug)]
struct MooncakeHostMemAllocator;

#[pymethods]
impl MooncakeHostMemAllocator {
    #[new]
    fn new() -> Self {
        Self
    }

    /// The address of `size` new bytes, or 0. They last until `free`, even if the allocator does not.
    #[pyo3(signature = (size, /))]
    fn alloc(&self, py: Python<'_>, size: usize) -> PyResult<u64> {
        allocate(size).or_else(|error| logging::failed(py, "alloc", 0, error))
    }

    /// Frees what `alloc` gave, which must not be registered or in use. Returns 0 or -1.
    #[pyo3(signature = (ptr, /))]
    fn free(&self, py: Python<'_>, ptr: u64) -> PyResult<i32> {
        let Some(buffer) = allocations().lock().remove(&ptr) else {
            let cause = format_args!("{ptr:#x} is not an address that alloc gave this process");
            return logging::failed(py, "free", -1, cause);
        };
        py.detach(|| drop(buffer));
        Ok(0)
    }
}

/// The address of the allocator's `alloc` as a C function, `void *(size_t)`.
#[pyfunction]
fn get_alloc_func_addr() -> usize {
    extern "C" fn alloc(size: usize) -> usize {
        allocate(size).unwrap_or(0) as usize
    }
    (alloc as *const ()).expose_provenance()
}

/// The address of the allocator's `free` as a C function, `void (void *)`.
#[pyfunction]
fn get_free_func_addr() -> usize {
    extern "C" fn free(addr: usize) {
        let _buffer = allocations().lock().remove(&(addr as u64));
    }
    (free as *const ()).expose_provenance()
}

fn allocate(size: usize) -> Result<u64, TransferError> {
    let memory = match BOUND_NODE.get() {
        Some(node) => Memory::allocate_on(size, node),
        None => Memory::allocate(size),
    };
    let buffer = Buffer::new(memory?, Access::Local);
    let addr = buffer.addr();
    allocations().lock().insert(addr, buffer);
    Ok(addr)
}

fn allocations() -> &'static Mutex<BTreeMap<u64, Buffer>> {
    ALLOCATIONS.cell().get_or_init(Mutex::default)
}

/// Confines this thread to the CPUs of a NUMA node, whose memory it then prefers.
///
/// If the thread may use no CPU there, this logs a warning and changes nothing.
#[pyfunction]
fn bind_to_numa_node(py: Python<'_>, node: i32) -> PyResult<()> {
    if let Ok(node) = u32::try_from(node)
        && py.detach(|| Topology::discover().pin_thread(node))?
    {
        BOUND_NODE.set(Some(node));
        return Ok(());
    }
    let message = format_args!("not bound: this thread may use no CPU of NUMA node {node}");
    logging::log(py, Level::WARN, message)
}
