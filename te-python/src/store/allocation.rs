//! The memory of a `BufferPool`.

use std::{
    num::NonZero,
    slice,
    sync::{Arc, Weak},
};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use transfer_engine::{Access, Region};

use super::cell::Store;
use crate::{memory, node::Node, process_bound::ProcessBound};

/// Zeroed host memory that is registered with a store's engine. It may outlast both.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Debug)]
pub(super) struct Allocation {
    region: Region,
    node: ProcessBound<Weak<Node>>,
}

#[pymethods]
impl Allocation {
    #[new]
    fn new(py: Python<'_>, store: &Store, len: usize, alignment: NonZero<usize>) -> PyResult<Self> {
        let node = store.0.connection().map_err(refusal)?.node.clone();
        let region = memory::allocate_aligned(len, alignment, Access::Local).map_err(refusal)?;
        (node.register_regions(py, slice::from_ref(&region))?).map_err(refusal)?;
        let node = ProcessBound::new(Arc::downgrade(&node));
        Ok(Self { region, node })
    }

    #[getter]
    fn addr(&self) -> u64 {
        self.region.addr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(node) = self.node.get().ok().and_then(Weak::upgrade) {
            // It fails only if the engine has withdrawn the memory already.
            Python::try_attach(|py| node.unregister(py, &[self.region.addr()]));
        }
    }
}

fn refusal(cause: impl std::error::Error) -> PyErr {
    PyRuntimeError::new_err(format!("the pool cannot get memory: {cause}"))
}
