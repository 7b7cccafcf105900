//! The results of calls, and their names.

use std::ffi::c_char;

use crate::counts;

/// A `CUresult`.
pub(crate) type Status = u32;

pub(crate) const SUCCESS: Status = 0;

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        $(pub(crate) const $name: Status = $code;)*

        const NAMES: &[(Status, &str)] =
            &[$(($name, concat!("CUDA_ERROR_", stringify!($name), "\0")),)*];
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    ECC_UNCORRECTABLE = 214,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    MISALIGNED_ADDRESS = 716,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_IMPLICIT = 906,
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: &mut *const c_char) -> Status {
    counts::CALLS.add(1);
    let Some((_, text)) = NAMES.iter().find(|(code, _)| *code == status) else {
        return INVALID_VALUE;
    };
    *name = text.as_ptr().cast();
    SUCCESS
}
