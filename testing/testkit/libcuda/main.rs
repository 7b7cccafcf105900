//! A stand-in for `libcuda.so.1`, for tests on machines without a GPU.
//!
//! It has the calls that `memory-cuda` makes, and is at least as strict as the driver. The build
//! script compiles it with the standard library alone; `te_testkit::gpu` lists its variables.

#![allow(non_snake_case, unsafe_code)]

mod allocation;
#[cfg(not(before_cuda_12_8))]
mod batch;
mod capture;
mod copy;
mod counts;
mod device;
mod event;
mod global;
mod handles;
mod interpreter;
mod ipc;
mod kernel;
mod memory;
mod os;
mod pin;
mod ptx;
mod queue;
mod random;
mod status;
mod stream;

use std::env;

use crate::status::*;

/// Runs the body of a call, which like all of them needs `cuInit` first and is not for host functions.
fn call(body: impl FnOnce() -> Result<(), Status>) -> Status {
    counts::CALLS.add(1);
    let result = require(!device::all().is_empty(), NOT_INITIALIZED)
        .and(require(!queue::IS_WORKER.get(), NOT_PERMITTED))
        .and_then(|()| body());
    result.err().unwrap_or(SUCCESS)
}

fn require(condition: bool, otherwise: Status) -> Result<(), Status> {
    condition.then_some(()).ok_or(otherwise)
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Whether the test has asked for a platform on which `feature` does not work.
fn refuses(feature: &str) -> bool {
    let list = env::var("KVFERRY_STAND_IN_REFUSE").unwrap_or_default();
    list.split(',').any(|word| word == feature)
}
