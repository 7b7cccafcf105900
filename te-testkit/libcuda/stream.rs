//! Streams, whose work a thread of each device does a little later.

use std::{
    cell::Cell,
    collections::VecDeque,
    ffi::c_int,
    mem, ptr, slice,
    sync::{
        Condvar, Mutex, MutexGuard,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use crate::{device::Device, *};

/// Long enough for a caller that does not wait to see the old bytes.
const DELAY: Duration = Duration::from_micros(200);
const NON_BLOCKING: u32 = 1;
/// Lower handles name the default streams, which are refused.
const FIRST_HANDLE: usize = 16;
const CAPTURE_MODE_RELAXED: u32 = 2;

static STREAMS: Mutex<Vec<&'static Stream>> = Mutex::new(Vec::new());

thread_local! {
    /// Whether this is a thread that runs callbacks.
    pub(crate) static IS_WORKER: Cell<bool> = const { Cell::new(false) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

struct Stream {
    device: &'static Device,
    unfinished: AtomicUsize,
    /// Of a copy that failed, until a callback or a synchronisation has reported it.
    status: AtomicU32,
}

/// The work of all streams of a device.
#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    added: Condvar,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(&'static Stream, Job)>,
    is_held: bool,
    is_failing: bool,
}

enum Job {
    Copy(Box<dyn FnOnce() + Send>),
    Callback(Box<dyn FnOnce(Status) + Send>),
}

impl Queue {
    pub(crate) fn work(&self) -> ! {
        IS_WORKER.set(true);
        loop {
            let has_to_wait = |state: &mut State| state.is_held || state.jobs.is_empty();
            drop(self.added.wait_while(self.lock(), has_to_wait));
            thread::sleep(DELAY);
            let mut state = self.lock();
            if state.is_held {
                continue;
            }
            let (jobs, is_failing) = (mem::take(&mut state.jobs), state.is_failing);
            drop(state);
            for (stream, job) in jobs {
                match job {
                    Job::Copy(copy) if is_failing => {
                        drop(copy);
                        stream.status.store(ECC_UNCORRECTABLE, SeqCst);
                    }
                    Job::Copy(copy) => copy(),
                    Job::Callback(callback) => callback(stream.status.swap(SUCCESS, SeqCst)),
                }
                stream.unfinished.fetch_sub(1, SeqCst);
            }
            let _state = self.lock();
            self.finished.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Stream {
    /// The stream must be one of the current context.
    fn named(handle: usize) -> Result<&'static Self, Status> {
        let index = handle.wrapping_sub(FIRST_HANDLE);
        let stream = *STREAMS.lock().unwrap().get(index).ok_or(INVALID_HANDLE)?;
        require(ptr::eq(stream.device, device::current()?), INVALID_CONTEXT)?;
        Ok(stream)
    }

    fn push(&'static self, job: Job) {
        self.unfinished.fetch_add(1, SeqCst);
        self.device.queue.lock().jobs.push_back((self, job));
        self.device.queue.added.notify_one();
    }

    fn push_copy(&'static self, copy: impl FnOnce() + Send + 'static) {
        self.push(Job::Copy(Box::new(copy)));
    }

    fn synchronize(&self) -> Result<(), Status> {
        let (queue, is_busy) = (&self.device.queue, || self.unfinished.load(SeqCst) > 0);
        drop(queue.finished.wait_while(queue.lock(), |_| is_busy()));
        let status = self.status.swap(SUCCESS, SeqCst);
        require(status == SUCCESS, status)
    }
}

/// For the calls that a graph's capture forbids. The application might be capturing at any time.
pub(crate) fn despite_capture() -> Result<(), Status> {
    let is_relaxed = CAPTURE_MODE.get() == CAPTURE_MODE_RELAXED;
    require(is_relaxed, CAPTURE_UNSUPPORTED)
}

fn is_pinned(host: usize, len: usize) -> Result<bool, Status> {
    match memory::find(host, len)? {
        Some(block) => require(block.device.is_none(), INVALID_VALUE).map(|()| true),
        None => Ok(false),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    call(|| {
        require(*mode <= CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(handle: &mut usize, flags: u32) -> Status {
    call(|| {
        require(flags == NON_BLOCKING, INVALID_VALUE)?;
        let stream = Stream {
            device: device::current()?,
            unfinished: AtomicUsize::new(0),
            status: AtomicU32::new(SUCCESS),
        };
        let mut streams = STREAMS.lock().unwrap();
        *handle = FIRST_HANDLE + streams.len();
        streams.push(Box::leak(Box::new(stream)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    call(|| despite_capture().and(Stream::named(stream))?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamAddCallback(
    stream: usize,
    callback: extern "C" fn(usize, Status, usize),
    data: usize,
    flags: u32,
) -> Status {
    call(|| {
        require(flags == 0, INVALID_VALUE)?;
        let callback = move |status| callback(stream, status, data);
        Stream::named(stream)?.push(Job::Callback(Box::new(callback)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(addr: usize, value: u8, len: usize, stream: usize) -> Status {
    call(|| {
        let block = memory::on_current_device(addr, len)?;
        Stream::named(stream)?.push_copy(move || block.fill(addr, value, len));
        Ok(())
    })
}

/// Pageable memory is read at once and pinned memory later. Either lands later.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    addr: usize,
    host: usize,
    len: usize,
    stream: usize,
) -> Status {
    call(|| {
        let block = memory::on_current_device(addr, len)?;
        // SAFETY: the caller keeps the source valid for as long as the driver would need it.
        let source =
            move || unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(host), len) };
        let snapshot: Option<Vec<u8>> = (!is_pinned(host, len)?).then(|| source().to_vec());
        Stream::named(stream)?.push_copy(move || {
            let source = snapshot.as_deref().unwrap_or_else(|| source());
            // SAFETY: the range is inside the block.
            unsafe { block.pointer(addr).copy_from(source.as_ptr(), len) };
        });
        Ok(())
    })
}

/// The driver may return early for pageable memory too, so this always does.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    host: usize,
    addr: usize,
    len: usize,
    stream: usize,
) -> Status {
    call(|| {
        let block = memory::on_current_device(addr, len)?;
        is_pinned(host, len)?;
        Stream::named(stream)?.push_copy(move || {
            let target = ptr::with_exposed_provenance_mut(host);
            // SAFETY: the range is inside the block, and the caller keeps the target valid.
            unsafe { block.pointer(addr).copy_to(target, len) };
        });
        Ok(())
    })
}

/// Not part of CUDA: has a device keep its work waiting, or fail its copies. Returns how much work
/// is waiting.
#[unsafe(no_mangle)]
extern "C" fn standInControl(device: c_int, is_held: bool, is_failing: bool) -> usize {
    let queue = &device::numbered(device).expect("a stand-in GPU").queue;
    let mut state = queue.lock();
    (state.is_held, state.is_failing) = (is_held, is_failing);
    queue.added.notify_one();
    state.jobs.len()
}
