//! Streams: non-blocking ones, and the legacy stream of each context.

use std::ffi::c_int;

use crate::{
    handles::Handles,
    queue::{Job, LEGACY_LANE, Mark, Queue},
    *,
};

const NON_BLOCKING: u32 = 1;

static STREAMS: Handles<Stream> = Handles::starting_at(1 << 32);

#[derive(Clone, Copy)]
pub(crate) struct Stream {
    queue: &'static Queue,
    lane: usize,
}

/// The null stream, or `CU_STREAM_LEGACY`.
pub(crate) fn is_legacy(handle: usize) -> bool {
    handle <= 1
}

impl Stream {
    /// For copies, which on the legacy stream would hold up the application.
    pub(crate) fn non_blocking(handle: usize) -> Result<Self, Status> {
        STREAMS.get(handle).copied()
    }

    pub(crate) fn any(handle: usize) -> Result<Self, Status> {
        if !is_legacy(handle) {
            return Self::non_blocking(handle);
        }
        let device = device::current()?;
        device.capture.use_legacy_stream()?;
        let (queue, lane) = (&device.queue, LEGACY_LANE);
        Ok(Self { queue, lane })
    }

    pub(crate) fn push(self, job: Job) {
        pin::wait_for_registration();
        self.queue.push(self.lane, job);
    }

    pub(crate) fn mark(self) -> Mark {
        self.queue.mark(self.lane)
    }
}

fn create(flags: u32) -> Result<usize, Status> {
    require(flags == NON_BLOCKING, INVALID_VALUE)?;
    let queue = &device::current()?.queue;
    let lane = queue.add_lane();
    STREAMS.add(Stream { queue, lane })
}

/// Any priority will do, since the driver clamps it. It is only a hint, and promises no order.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(handle: &mut usize, flags: u32, _: c_int) -> Status {
    call(|| create(flags).map(|stream| *handle = stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, capture_status: &mut u32) -> Status {
    const NONE: u32 = 0;
    call(|| {
        match is_legacy(stream) {
            true => device::current()?.capture.query_legacy_stream()?,
            false => _ = Stream::non_blocking(stream)?,
        }
        *capture_status = NONE;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        let stream = Stream::any(stream)?;
        stream.queue.wait(&stream.mark())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: usize,
    function: extern "C" fn(usize),
    data: usize,
) -> Status {
    call(|| {
        Stream::any(stream)?.push(Job::HostFunction(Box::new(move || function(data))));
        Ok(())
    })
}
