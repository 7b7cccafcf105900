//! Python's buffer protocol, in both directions.

use std::{ffi::c_int, slice};

use pyo3::{buffer::PyUntypedBuffer, exceptions::PyTypeError, ffi, prelude::*};

/// The bytes of an object such as `bytes` or an array, which stay in place while this exists.
///
/// Dropping it takes the GIL.
#[derive(Debug)]
pub(super) struct Part(PyUntypedBuffer);

impl Part {
    pub(super) fn bytes(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the export is contiguous and keeps the bytes. As with `file.write`, the
            // caller must not change them during the call.
            len => unsafe { slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Part {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        // A memoryview fills in the shape and strides that ctypes leaves out.
        let view = pyo3::types::PyMemoryView::from(&value)?;
        let buffer = PyUntypedBuffer::get(&view)?;
        match buffer.is_c_contiguous() {
            true => Ok(Self(buffer)),
            false => Err(PyTypeError::new_err("a value must be contiguous")),
        }
    }
}

/// A copy of a value, which offers the buffer protocol and stays at its address while it exists.
#[pyclass(frozen, module = "kvferry.store")]
#[derive(Debug)]
pub(super) struct BufferHandle {
    addr: usize,
    /// Python writes through `addr`, so only the length is ever read here.
    bytes: Vec<u8>,
}

impl From<Vec<u8>> for BufferHandle {
    fn from(mut bytes: Vec<u8>) -> Self {
        let addr = bytes.as_mut_ptr().expose_provenance();
        Self { addr, bytes }
    }
}

#[pymethods]
impl BufferHandle {
    /// The address of the first byte.
    fn ptr(&self) -> usize {
        self.addr
    }

    /// The length in bytes.
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn __len__(&self) -> usize {
        self.bytes.len()
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(slf.get().addr);
        let len = slf.get().bytes.len() as isize;
        // SAFETY: Python passes a view to fill, which then keeps this object and so the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}
