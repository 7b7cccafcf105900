//! A device that outlives a reset of its hardware.
//!
//! It stands in front of whichever device is open, so that workers and links keep their handles.
//! Queue pairs and memory regions are not replaced: their owners make new ones.

use std::{io, mem, ops::Range, sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use transport_core::Region;

use super::{
    Completion, CompletionQueue, Device, DmaBufAt, Keys, Limits, Loss, MemoryRegion, Port,
    QueuePair,
};

#[derive(Debug)]
pub(crate) struct Resettable {
    name: String,
    limits: Limits,
    open: Mutex<Option<Arc<dyn Device>>>,
    /// From a loss until the device is fit for use again, which is some time after it is open.
    outage: Mutex<Option<&'static str>>,
    queues: Mutex<Vec<Arc<Queue>>>,
}

impl Resettable {
    pub(crate) fn new(device: Arc<dyn Device>) -> Self {
        Self {
            name: device.name().to_owned(),
            limits: device.limits(),
            open: Mutex::new(Some(device)),
            outage: Mutex::default(),
            queues: Mutex::default(),
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.outage.lock().is_some()
    }

    /// Lets go of the device. The port is down for `reason` until [`resume`](Self::resume).
    pub(crate) fn close(&self, reason: &'static str) {
        *self.outage.lock() = Some(reason);
        let _closed_last = self.open.lock().take();
        for queue in self.queues.lock().iter() {
            queue.replace(None);
        }
    }

    /// Puts `device` in the place of the one that was closed.
    pub(crate) fn open(&self, device: Arc<dyn Device>) -> io::Result<()> {
        for queue in self.queues.lock().iter() {
            queue.replace(Some(device.create_completion_queue(queue.depth)?));
        }
        *self.open.lock() = Some(device);
        Ok(())
    }

    pub(crate) fn resume(&self) {
        *self.outage.lock() = None;
    }

    fn device(&self) -> io::Result<Arc<dyn Device>> {
        self.open.lock().clone().ok_or_else(closed)
    }
}

impl Device for Resettable {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn port(&self) -> io::Result<Port> {
        if let Some(reason) = *self.outage.lock() {
            return Err(io::Error::other(reason));
        }
        self.device()?.port()
    }

    fn pkey(&self, index: u16) -> Option<u16> {
        self.device().ok()?.pkey(index)
    }

    fn has_port_changed(&self) -> bool {
        self.device().is_ok_and(|device| device.has_port_changed())
    }

    fn loss(&self) -> Option<Loss> {
        self.device().ok()?.loss()
    }

    /// On a device that is lost this succeeds, so that the other NICs can serve the region.
    fn register(
        &self,
        region: &Region,
        chunk: Range<u64>,
        dma_buf: Option<DmaBufAt<'_>>,
    ) -> io::Result<Box<dyn MemoryRegion>> {
        let Ok(device) = self.device() else {
            return Ok(Box::new(Unregistered));
        };
        match device.register(region, chunk, dma_buf) {
            Err(_) if device.loss().is_some() => Ok(Box::new(Unregistered)),
            registered => registered,
        }
    }

    fn create_completion_queue(&self, depth: usize) -> io::Result<Arc<dyn CompletionQueue>> {
        let open = Some(self.device()?.create_completion_queue(depth)?);
        let queue = Arc::new(Queue {
            depth,
            state: Mutex::new(QueueState {
                open,
                is_woken: false,
            }),
            woken: Condvar::new(),
        });
        self.queues.lock().push(queue.clone());
        Ok(queue)
    }
}

/// Holds a region's place until the device is back.
#[derive(Debug)]
struct Unregistered;

impl MemoryRegion for Unregistered {
    fn keys(&self) -> Keys {
        Keys {
            local: 0,
            remote: 0,
        }
    }
}

#[derive(Debug)]
struct Queue {
    depth: usize,
    state: Mutex<QueueState>,
    woken: Condvar,
}

#[derive(Debug)]
struct QueueState {
    open: Option<Arc<dyn CompletionQueue>>,
    /// Ends the next wait while no queue is open.
    is_woken: bool,
}

impl Queue {
    /// The old queue may have been woken or armed, so the wait on each side of the change ends.
    fn replace(&self, new: Option<Arc<dyn CompletionQueue>>) {
        let mut state = self.state.lock();
        let old = mem::replace(&mut state.open, new);
        old.iter().chain(&state.open).for_each(|queue| queue.wake());
        state.is_woken = true;
        self.woken.notify_one();
        // Destroying the old one may block.
        drop(state);
    }
}

impl CompletionQueue for Queue {
    fn create_queue_pair(self: Arc<Self>, depth: usize) -> io::Result<Box<dyn QueuePair>> {
        let open = self.state.lock().open.clone();
        open.ok_or_else(closed)?.create_queue_pair(depth)
    }

    fn poll(&self, completions: &mut Vec<Completion>) {
        if let Some(queue) = &self.state.lock().open {
            queue.poll(completions);
        }
    }

    fn arm(&self) {
        if let Some(queue) = &self.state.lock().open {
            queue.arm();
        }
    }

    fn wait(&self, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        if let Some(queue) = state.open.clone() {
            drop(state);
            return queue.wait(timeout);
        }
        match timeout {
            _ if state.is_woken => {}
            Some(timeout) => _ = self.woken.wait_for(&mut state, timeout),
            None => self.woken.wait(&mut state),
        }
        state.is_woken = false;
    }

    fn wake(&self) {
        let mut state = self.state.lock();
        if let Some(queue) = state.open.clone() {
            drop(state);
            return queue.wake();
        }
        state.is_woken = true;
        self.woken.notify_one();
    }
}

fn closed() -> io::Error {
    io::Error::other("the device is lost")
}
