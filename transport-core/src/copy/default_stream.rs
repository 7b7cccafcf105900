//! Waiting for the work that the application has queued on a device's default stream.
//!
//! Programs written for `cudaMemcpy` rely on that wait: without it, a kernel that was to clear a
//! tensor may run after the bytes have landed there.

use std::{
    fmt, io, mem, process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::{DeviceQueue, workers::Workers};
use crate::{Device, Error, Region, Result};

/// Far longer than any pass of a model.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAUSE: Duration = Duration::from_millis(1);

/// Returns once each device of `regions` has done what its default stream holds now.
///
/// It fails after 60 s. Dropping this future only ends the wait.
pub async fn after_default_streams<'a>(
    regions: impl IntoIterator<Item = &'a Region>,
) -> Result<()> {
    for queue in DeviceQueue::of(regions) {
        let (sender, passed) = oneshot::channel();
        let waiting = Arc::new(());
        let awaited = Arc::downgrade(&waiting);
        let is_cancelled = move || awaited.strong_count() == 0;
        queue.after_default_stream(is_cancelled, |result| drop(sender.send(result)));
        passed.await.unwrap_or(Err(Error::Closed))?;
    }
    Ok(())
}

impl DeviceQueue {
    /// The queue of each device that `regions` are on, once.
    pub(crate) fn of<'a>(
        regions: impl IntoIterator<Item = &'a Region>,
    ) -> SmallVec<[&'static Self; 1]> {
        let mut queues = SmallVec::new();
        (regions.into_iter().filter_map(Region::queue)).for_each(|queue| {
            if !queues.contains(&queue) {
                queues.push(queue);
            }
        });
        queues
    }

    /// Calls `then` once the default stream has done what it holds now, or the wait `is_cancelled`
    /// or has lasted too long. `then` must not block.
    pub(crate) fn after_default_stream(
        &'static self,
        is_cancelled: impl Fn() -> bool + Send + 'static,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let stream = &self.default_stream;
        if process::id() != stream.process {
            let reason = "a forked child cannot use its parent's GPUs; start it with `spawn`";
            return then(Err(Error::Invalid(reason.to_owned())));
        }
        let waiter = Waiter {
            since: Instant::now(),
            is_cancelled: Box::new(is_cancelled),
            then: Box::new(then),
        };
        stream.later.lock().push(waiter);
        stream.watcher.spawn(|| stream.watch());
    }
}

/// One thread watches the stream for all who wait. It polls, so that a wait can be given up.
pub(super) struct DefaultStream {
    device: &'static dyn Device,
    process: u32,
    /// Those who came after the mark was set.
    later: Mutex<Vec<Waiter>>,
    watcher: Workers,
}

struct Waiter {
    since: Instant,
    is_cancelled: Box<dyn Fn() -> bool + Send>,
    then: Box<dyn FnOnce(Result<()>) + Send>,
}

impl DefaultStream {
    pub(super) fn new(device: &'static dyn Device) -> Self {
        Self {
            device,
            process: process::id(),
            later: Mutex::default(),
            watcher: Workers::new("kvferry-stream", 1, Some(device)),
        }
    }

    fn watch(&self) {
        let mut waiters = mem::take(&mut *self.later.lock());
        let (started, mut is_marked) = (Instant::now(), false);
        while !waiters.is_empty() {
            if let Some(result) = self.poll(&mut is_marked).transpose() {
                return waiters.into_iter().for_each(|it| (it.then)(result.clone()));
            }
            let mut leaving: Vec<_> = waiters.extract_if(.., |it| it.gives_up()).collect();
            leaving.extend(self.later.lock().extract_if(.., |it| it.gives_up()));
            leaving.into_iter().for_each(Waiter::give_up);
            thread::sleep(MAX_PAUSE.min(started.elapsed() / 4));
        }
    }

    fn poll(&self, is_marked: &mut bool) -> Result<Option<()>> {
        *is_marked = *is_marked || self.device.mark_default_stream()?;
        Ok((*is_marked && self.device.has_reached_mark()?).then_some(()))
    }
}

impl Waiter {
    fn gives_up(&self) -> bool {
        (self.is_cancelled)() || self.since.elapsed() >= TIMEOUT
    }

    fn give_up(self) {
        if (self.is_cancelled)() {
            return (self.then)(Err(Error::Cancelled));
        }
        let reason = format!("it has been busy, or barred by a graph's capture, for {TIMEOUT:?}");
        let cause = io::Error::new(io::ErrorKind::TimedOut, reason);
        (self.then)(Err(Error::io("wait for the GPU's default stream", cause)));
    }
}

impl fmt::Debug for DefaultStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DefaultStream").finish_non_exhaustive()
    }
}
