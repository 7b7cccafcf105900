use std::{
    ffi::c_void,
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use transport_core::{Result, Stage};

use crate::{
    driver::{Driver, Handle, Status},
    gpu::Gpu,
};

/// Long enough to hide the cost of a copy's calls, and short enough to overlap within one frame.
const STAGE_LEN: usize = 512 << 10;
/// Twice what the 64 connections of one stalled link can hold.
const MAX_STAGES: usize = 256;

/// The pinned buffers of one GPU. They are made on demand and kept, since freeing pinned memory
/// waits for the whole GPU.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    idle: Mutex<Vec<Slot>>,
    made: AtomicUsize,
}

/// A pinned buffer, and the stream that its copies run on.
#[derive(Clone, Copy, Debug)]
struct Slot {
    addr: usize,
    stream: Handle,
}

/// A slot on loan from the pool.
#[derive(Debug)]
pub(crate) struct PinnedStage {
    gpu: &'static Gpu,
    slot: Slot,
    is_copying: bool,
    /// Set by a callback behind the latest copy, if one has been asked for.
    signal: Option<Arc<Signal>>,
    result: Result<()>,
}

type Signal = Mutex<Progress>;

#[derive(Debug)]
enum Progress {
    Awaited(Waker),
    Ended(Status),
}

impl PinnedStage {
    pub(crate) fn take(gpu: &'static Gpu) -> Option<Self> {
        let idle = gpu.pool.idle.lock().pop();
        Some(Self {
            gpu,
            slot: idle.or_else(|| Slot::make(gpu))?,
            is_copying: false,
            signal: None,
            result: Ok(()),
        })
    }

    fn start(
        &mut self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Driver, *mut u8, Handle) -> Status,
    ) {
        assert!(offset <= STAGE_LEN && len <= STAGE_LEN - offset);
        (self.is_copying, self.signal) = (true, None);
        let Slot { addr, stream } = self.slot;
        let host = ptr::with_exposed_provenance_mut(addr + offset);
        self.record(self.gpu.call("copy", |driver| copy(driver, host, stream)));
    }

    fn ask_for_signal(&self, waker: &Waker) -> Result<Arc<Signal>> {
        let signal = Arc::new(Mutex::new(Progress::Awaited(waker.clone())));
        let share = Arc::into_raw(signal.clone()).cast_mut();
        // Unlike a host function, a callback also runs after an error, so the task always wakes.
        // SAFETY: `on_end` takes over the share, and makes no call to the driver.
        let added = self.gpu.call("copy", |driver| unsafe {
            (driver.add_callback)(self.slot.stream, on_end, share.cast(), 0)
        });
        if added.is_err() {
            // SAFETY: the callback will not run, so the share is still ours.
            drop(unsafe { Arc::from_raw(share) });
        }
        added.map(|()| signal)
    }

    fn record(&mut self, result: Result<()>) {
        if self.result.is_ok() {
            self.result = result;
        }
    }
}

// SAFETY: `is_copying` is cleared only once the stream has passed the latest copy or lost its
// context, and dropping waits.
unsafe impl Stage for PinnedStage {
    fn bytes(&mut self) -> &mut [u8] {
        // The failure stays on record for `wait` and `poll_done`.
        let _ = self.wait();
        let start = ptr::with_exposed_provenance_mut(self.slot.addr);
        // SAFETY: the initialised buffer is on loan to this value alone, and no copy is running.
        unsafe { slice::from_raw_parts_mut(start, STAGE_LEN) }
    }

    unsafe fn start_copy_in(&mut self, addr: u64, offset: usize, len: usize) {
        // SAFETY: `start` checks the host's range, and the caller vouches for the device's.
        self.start(offset, len, |driver, host, stream| unsafe {
            (driver.copy_in)(addr, host, len, stream)
        });
    }

    unsafe fn start_copy_out(&mut self, addr: u64, offset: usize, len: usize) {
        // SAFETY: as in `start_copy_in`.
        self.start(offset, len, |driver, host, stream| unsafe {
            (driver.copy_out)(host, addr, len, stream)
        });
    }

    fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.is_copying {
            return Poll::Ready(self.result.clone());
        }
        let Some(signal) = &self.signal else {
            self.signal = self.ask_for_signal(cx.waker()).ok();
            return match self.signal {
                Some(_) => Poll::Pending,
                None => Poll::Ready(self.wait()),
            };
        };
        let status = match &mut *signal.lock() {
            Progress::Ended(status) => *status,
            Progress::Awaited(waker) => {
                waker.clone_from(cx.waker());
                return Poll::Pending;
            }
        };
        self.is_copying = false;
        self.record(self.gpu.check(status, "copy"));
        Poll::Ready(self.result.clone())
    }

    fn wait(&mut self) -> Result<()> {
        if self.is_copying {
            self.record(self.gpu.synchronize(self.slot.stream, "copy"));
            // The callback has run by now, and may have been the one to hear of a failure.
            if let Some(signal) = self.signal.take()
                && let Progress::Ended(status) = *signal.lock()
            {
                self.record(self.gpu.check(status, "copy"));
            }
            self.is_copying = false;
        }
        self.result.clone()
    }
}

impl Drop for PinnedStage {
    fn drop(&mut self) {
        let _ = self.wait();
        self.gpu.pool.idle.lock().push(self.slot);
    }
}

impl Slot {
    /// A failure uses up a place too, so a host that is short of pinned memory is not asked forever.
    fn make(gpu: &Gpu) -> Option<Self> {
        if gpu.pool.made.fetch_add(1, Ordering::Relaxed) >= MAX_STAGES {
            return None;
        }
        let stream = gpu.create_stream().ok()?;
        let mut start = ptr::null_mut();
        // SAFETY: `start` is valid for the call.
        let pin = |driver: &Driver| unsafe { (driver.allocate_pinned)(&mut start, STAGE_LEN, 0) };
        gpu.call("pin a buffer", pin).ok()?;
        // SAFETY: that many bytes were just allocated there.
        unsafe { start.write_bytes(0, STAGE_LEN) };
        let addr = start.expose_provenance();
        Some(Self { addr, stream })
    }
}

unsafe extern "C" fn on_end(_: Handle, status: Status, share: *mut c_void) {
    // SAFETY: the driver calls this once, with the share that `ask_for_signal` gave up.
    let signal = unsafe { Arc::from_raw(share.cast::<Signal>()) };
    let before = std::mem::replace(&mut *signal.lock(), Progress::Ended(status));
    if let Progress::Awaited(waker) = before {
        waker.wake();
    }
}
