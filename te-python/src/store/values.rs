//! Python's buffer protocol, in both directions.
//!
//! The layout of `Py_buffer` joined the stable ABI only in 3.11, so nothing here looks inside one.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr, slice,
};

use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    ffi,
    prelude::*,
    types::PyMemoryView,
};

unsafe extern "C" {
    /// In the stable ABI since 3.2. It holds no export, so the caller must.
    fn PyObject_AsReadBuffer(
        object: *mut ffi::PyObject,
        start: *mut *const c_void,
        len: *mut isize,
    ) -> c_int;

    /// In the stable ABI since 3.11, and exported with the same signature by 3.10.
    fn PyBuffer_FillInfo(
        view: *mut c_void,
        owner: *mut ffi::PyObject,
        start: *mut c_void,
        len: isize,
        is_read_only: c_int,
        flags: c_int,
    ) -> c_int;
}

/// The bytes of an object such as `bytes` or an array, which stay in place while this exists.
#[derive(Debug)]
pub(super) struct Part {
    addr: usize,
    len: usize,
    /// Holds the export. No other code has this view, so none can release it.
    _view: Py<PyMemoryView>,
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        match self.len {
            0 => &[],
            // SAFETY: the export is contiguous and keeps the bytes. As with `file.write`, the
            // caller must not change them during the call.
            len => unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.addr), len) },
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Part {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (py, view) = (value.py(), PyMemoryView::from(&value)?);
        let (mut start, mut len) = (ptr::null(), 0);
        // SAFETY: the view is live, and the other two are places for the results.
        if unsafe { PyObject_AsReadBuffer(view.as_ptr(), &raw mut start, &raw mut len) } != 0 {
            let error = PyErr::fetch(py);
            return Err(match error.is_instance_of::<PyBufferError>(py) {
                true => PyTypeError::new_err("a value must be contiguous"),
                false => error,
            });
        }
        Ok(Self {
            addr: start.expose_provenance(),
            len: len.unsigned_abs(),
            _view: view.unbind(),
        })
    }
}

/// A copy of a value, which stays at its address while it exists.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Debug)]
pub(super) struct Value {
    #[pyo3(get)]
    addr: usize,
    /// Python writes through `addr`, so only the length is ever read here.
    bytes: Vec<u8>,
}

impl From<Vec<u8>> for Value {
    fn from(mut bytes: Vec<u8>) -> Self {
        let addr = bytes.as_mut_ptr().expose_provenance();
        Self { addr, bytes }
    }
}

#[pymethods]
impl Value {
    fn __len__(&self) -> usize {
        self.bytes.len()
    }
}

/// Makes `Exporter`, a base class whose instances are writable buffers of the `size()` bytes at
/// `ptr()`. A subclass must keep those bytes in place for as long as the instance lives.
pub(super) fn exporter(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let mut slots = [
        ffi::PyType_Slot {
            slot: ffi::Py_bf_getbuffer,
            pfunc: export as *mut c_void,
        },
        ffi::PyType_Slot::default(),
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"kvferry._native.Exporter".as_ptr(),
        basicsize: 0,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_BASETYPE) as c_uint,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: the slots end with an empty one, and Python copies all but the name, which is static.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&raw mut spec)) }
}

/// # Safety
///
/// Only for Python to call, as the slot `bf_getbuffer`.
unsafe extern "C" fn export(owner: *mut ffi::PyObject, view: *mut c_void, flags: c_int) -> c_int {
    // SAFETY: Python calls a slot with the GIL held, on a live object.
    let object = unsafe { Bound::from_borrowed_ptr(Python::assume_attached(), owner) };
    let ask = |method| object.call_method0(method)?.extract::<usize>();
    match ask("ptr").and_then(|addr| Ok((addr, ask("size")?))) {
        Ok((addr, len)) => {
            let start = ptr::with_exposed_provenance_mut(addr);
            // SAFETY: Python passes a view to fill, which then keeps the object and so the bytes.
            unsafe { PyBuffer_FillInfo(view, owner, start, len as isize, 0, flags) }
        }
        Err(error) => {
            error.restore(object.py());
            -1
        }
    }
}
