//! The small classes of `kvferry.engine`, and Mooncake's numbers for errors.

use pyo3::{
    prelude::*,
    pybacked::{PyBackedBytes, PyBackedStr},
};
use transfer_engine::{Error, Notify, Operation, TransferError};

/// The direction of a transfer.
#[pyclass(frozen, eq, eq_int, hash, from_py_object, module = "kvferry.engine")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum TransferOpcode {
    Read = 0,
    Write = 1,
}

#[pymethods]
impl TransferOpcode {
    #[getter]
    fn name(&self) -> String {
        format!("{self:?}")
    }

    #[getter]
    fn value(&self) -> u8 {
        *self as u8
    }
}

impl From<TransferOpcode> for Operation {
    fn from(opcode: TransferOpcode) -> Self {
        match opcode {
            TransferOpcode::Read => Self::Read,
            TransferOpcode::Write => Self::Write,
        }
    }
}

/// A short message that follows a transfer.
#[pyclass(get_all, set_all, from_py_object, module = "kvferry.engine")]
#[derive(Clone, Debug)]
pub(super) struct TransferNotify {
    pub(super) name: String,
    pub(super) msg: String,
}

#[pymethods]
impl TransferNotify {
    #[new]
    #[pyo3(signature = (name="", msg=""))]
    fn new(name: &str, msg: &str) -> Self {
        Self {
            name: name.to_owned(),
            msg: msg.to_owned(),
        }
    }

    fn __repr__(&self) -> String {
        format!("TransferNotify({:?}, {:?})", self.name, self.msg)
    }
}

impl From<Notify> for TransferNotify {
    fn from(notify: Notify) -> Self {
        Self {
            name: notify.name,
            msg: notify.message,
        }
    }
}

/// Bytes, or text that stands for its UTF-8.
#[derive(FromPyObject)]
pub(super) enum Bytes {
    #[pyo3(annotation = "bytes")]
    Binary(PyBackedBytes),
    #[pyo3(annotation = "str")]
    Text(PyBackedStr),
}

impl Bytes {
    pub(super) fn as_slice(&self) -> &[u8] {
        match self {
            Self::Binary(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

/// For the calls that tell errors apart.
pub(super) fn code(error: &Error) -> i32 {
    match error {
        Error::Metadata(_) => -200,
        Error::Transfer(error) => match error.reason() {
            TransferError::Limit { .. } => -2,
            TransferError::NotRegistered { .. } => -3,
            TransferError::Overlap { .. } => -7,
            TransferError::Unreachable { .. } | TransferError::TimedOut { .. } => -102,
            TransferError::PeerMisbehaved { .. } => -103,
            TransferError::Io { .. } => -202,
            _ => -1,
        },
        _ => -1,
    }
}

/// For `transfer_check_status`.
pub(super) fn status(error: &Error) -> i32 {
    match error {
        Error::Transfer(error) if matches!(error.reason(), TransferError::TimedOut { .. }) => -2,
        _ => -1,
    }
}
