//! What the application's capture of a graph forbids.

use std::{
    cell::Cell,
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::*;

const MODE_RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

/// The capture of a blocking stream, with which the legacy stream would have to synchronise.
#[derive(Default)]
pub(crate) struct Capture {
    is_active: AtomicBool,
    is_spoiled: AtomicBool,
}

impl Capture {
    pub(crate) fn query_legacy_stream(&self) -> Result<(), Status> {
        require(!self.is_active.load(SeqCst), STREAM_CAPTURE_IMPLICIT)
    }

    pub(crate) fn use_legacy_stream(&self) -> Result<(), Status> {
        let spoil = |_: &Status| self.is_spoiled.store(true, SeqCst);
        self.query_legacy_stream().inspect_err(spoil)
    }
}

/// For the calls that any capture forbids. The application might be capturing at any time.
pub(crate) fn require_relaxed_mode() -> Result<(), Status> {
    require(MODE.get() == MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    call(|| {
        require(*mode <= MODE_RELAXED, INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
        Ok(())
    })
}

/// Not part of CUDA: begins or ends a capture. Returns whether the last one was spoiled.
#[unsafe(no_mangle)]
extern "C" fn standInCapture(device: c_int, is_active: bool) -> bool {
    let capture = &device::under_test(device).capture;
    capture.is_active.store(is_active, SeqCst);
    capture.is_spoiled.swap(false, SeqCst)
}
