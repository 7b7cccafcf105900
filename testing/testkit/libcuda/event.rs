//! Events, each of which stands for the work that a stream had when it was last recorded.

use std::sync::Mutex;

use crate::{handles::Handles, queue::Mark, stream::Stream, *};

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;

static EVENTS: Handles<Mutex<Mark>> = Handles::starting_at(2 << 32);

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut usize, flags: u32) -> Status {
    call(|| {
        require(
            flags & !(BLOCKING_SYNC | DISABLE_TIMING) == 0,
            INVALID_VALUE,
        )?;
        *event = EVENTS.add(Mutex::default())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    call(|| {
        let (event, stream) = (EVENTS.get(event)?, Stream::any(stream)?);
        pin::wait_for_registration();
        *event.lock().unwrap() = stream.mark();
        Ok(())
    })
}

/// Reports a failure, and leaves it for `cuEventSynchronize` to report too.
#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        let mark = EVENTS.get(event)?.lock().unwrap();
        device::current()?.queue.poll(&mark)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        let mut recorded = EVENTS.get(event)?.lock().unwrap();
        let mark = recorded.clone();
        recorded.forget_failures();
        drop(recorded);
        device::current()?.queue.wait(&mark)
    })
}
