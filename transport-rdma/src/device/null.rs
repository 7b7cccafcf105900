//! A device that moves nothing and succeeds at once, which leaves only the transport's own cost.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use transport_core::Region;

use super::{
    Completion, CompletionQueue, Device, Keys, Limits, MemoryRegion, Port, QueuePair, Route,
    WorkRequest,
    soft::{self, SoftQueue},
};

#[derive(Debug, Default)]
pub(crate) struct NullDevice {
    doorbells: Arc<AtomicUsize>,
}

impl NullDevice {
    /// How many chains have been posted.
    pub(crate) fn doorbells(&self) -> usize {
        self.doorbells.load(Ordering::Relaxed)
    }
}

impl Device for NullDevice {
    fn name(&self) -> &str {
        "null"
    }

    fn limits(&self) -> Limits {
        soft::LIMITS
    }

    fn port(&self) -> io::Result<Port> {
        Ok(soft::port(0, 4096))
    }

    fn register(&self, _: &Region, _: Range<u64>) -> io::Result<Box<dyn MemoryRegion>> {
        Ok(Box::new(NullRegion))
    }

    fn create_completion_queue(&self, depth: usize) -> io::Result<Arc<dyn CompletionQueue>> {
        let doorbells = self.doorbells.clone();
        let factory = move |queue| {
            let doorbells = doorbells.clone();
            Box::new(NullQueuePair { queue, doorbells }) as _
        };
        Ok(SoftQueue::create(depth, Box::new(factory)))
    }
}

#[derive(Debug)]
struct NullRegion;

impl MemoryRegion for NullRegion {
    fn keys(&self) -> Keys {
        Keys {
            local: 0,
            remote: 0,
        }
    }
}

#[derive(Debug)]
struct NullQueuePair {
    queue: Arc<SoftQueue>,
    doorbells: Arc<AtomicUsize>,
}

impl QueuePair for NullQueuePair {
    fn number(&self) -> u32 {
        1
    }

    fn connect(&mut self, _: &Route) -> io::Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, first_id: u64, chain: &[WorkRequest]) -> io::Result<()> {
        self.doorbells.fetch_add(1, Ordering::Relaxed);
        self.queue.push(Completion {
            id: first_id + chain.len() as u64 - 1,
            result: Ok(()),
        });
        Ok(())
    }
}
