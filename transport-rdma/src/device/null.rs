//! A device that moves nothing and succeeds at once, which leaves only the transport's own cost.

use std::{
    fmt, io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use transport_core::Region;

use super::{
    Completion, CompletionQueue, Device, DmaBufAt, Keys, Limits, MemoryRegion, Port, QueuePair,
    Route, WorkRequest,
    soft::{self, SoftQueue},
};

#[derive(Debug)]
pub(crate) struct NullDevice {
    name: String,
    answer: Answer,
    doorbells: Arc<AtomicUsize>,
}

/// What a device is asked to do with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MemoryCall {
    Register { addr: u64 },
    RegisterDmaBuf { addr: u64, offset: u64 },
    Deregister,
}

#[derive(Clone)]
struct Answer(Arc<dyn Fn(MemoryCall) -> io::Result<()> + Send + Sync>);

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Answer")
    }
}

impl Default for NullDevice {
    fn default() -> Self {
        Self::new(0, |_| Ok(()))
    }
}

impl NullDevice {
    /// A device whose calls on memory take as long as `answer`, and end as it does.
    pub(crate) fn new(
        index: usize,
        answer: impl Fn(MemoryCall) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: format!("null{index}"),
            answer: Answer(Arc::new(answer)),
            doorbells: Arc::default(),
        }
    }

    /// How many chains have been posted.
    #[cfg(test)]
    pub(crate) fn doorbells(&self) -> usize {
        self.doorbells.load(Ordering::Relaxed)
    }
}

impl Device for NullDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        soft::LIMITS
    }

    fn port(&self) -> io::Result<Port> {
        Ok(soft::port(0, 4096))
    }

    fn register(
        &self,
        _: &Region,
        chunk: Range<u64>,
        dma_buf: Option<DmaBufAt<'_>>,
    ) -> io::Result<Box<dyn MemoryRegion>> {
        let addr = chunk.start;
        self.answer.0(match dma_buf {
            Some((_, offset)) => MemoryCall::RegisterDmaBuf { addr, offset },
            None => MemoryCall::Register { addr },
        })?;
        Ok(Box::new(NullRegion(self.answer.clone())))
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
struct NullRegion(Answer);

impl Drop for NullRegion {
    fn drop(&mut self) {
        // As on real verbs, there is nobody to tell of a failure.
        let _ = self.0.0(MemoryCall::Deregister);
    }
}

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
