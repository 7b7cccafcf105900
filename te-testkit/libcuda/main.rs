//! A stand-in for `libcuda.so.1`, for tests on machines without a GPU.
//!
//! It has the calls that `memory-cuda` makes, and is at least as strict as the driver. The build
//! script compiles it with the standard library alone; `te_testkit::gpu` lists its variables.

#![allow(non_snake_case, unsafe_code)]

mod device;
mod memory;
mod stream;

use std::{env, ffi::c_char};

/// A `CUresult`.
type Status = u32;

const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const INVALID_CONTEXT: Status = 201;
const ECC_UNCORRECTABLE: Status = 214;
const INVALID_HANDLE: Status = 400;
const NOT_PERMITTED: Status = 800;
const CAPTURE_UNSUPPORTED: Status = 900;

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: &mut *const c_char) -> Status {
    let text = match status {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NOT_INITIALIZED => c"CUDA_ERROR_NOT_INITIALIZED",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        ECC_UNCORRECTABLE => c"CUDA_ERROR_ECC_UNCORRECTABLE",
        INVALID_HANDLE => c"CUDA_ERROR_INVALID_HANDLE",
        NOT_PERMITTED => c"CUDA_ERROR_NOT_PERMITTED",
        CAPTURE_UNSUPPORTED => c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        _ => return INVALID_VALUE,
    };
    *name = text.as_ptr();
    SUCCESS
}

/// Runs the body of a call, which like all of them needs `cuInit` first and is not for callbacks.
fn call(body: impl FnOnce() -> Result<(), Status>) -> Status {
    let result = require(!device::all().is_empty(), NOT_INITIALIZED)
        .and(require(!stream::IS_WORKER.get(), NOT_PERMITTED))
        .and_then(|()| body());
    result.err().unwrap_or(SUCCESS)
}

fn require(condition: bool, otherwise: Status) -> Result<(), Status> {
    condition.then_some(()).ok_or(otherwise)
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}
