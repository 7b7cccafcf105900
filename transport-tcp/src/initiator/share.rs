use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use transport_core::provider::{InFlight, Run, Slicer};

/// What a lane has been given and has not finished with.
#[derive(Debug, Default)]
pub(super) struct Load {
    bytes: AtomicUsize,
    batches: AtomicUsize,
}

impl Load {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn batches(&self) -> usize {
        self.batches.load(Ordering::Relaxed)
    }
}

/// A lane's hold on a batch. It counts towards the lane's load for as long as it lasts.
#[derive(Debug)]
pub(super) struct Hold {
    pub(super) batch: InFlight,
    len: usize,
    load: Arc<Load>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // This comes before the batch is let go, so its caller's next one finds the lane free.
        self.load.bytes.fetch_sub(self.len, Ordering::Relaxed);
        self.load.batches.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What is left to frame of one lane's stripe of a batch.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) hold: Arc<Hold>,
    slicer: Slicer,
    left: usize,
}

impl Share {
    /// The `len` bytes from where `slicer` stands.
    pub(super) fn new(batch: InFlight, slicer: Slicer, len: usize, load: Arc<Load>) -> Self {
        load.bytes.fetch_add(len, Ordering::Relaxed);
        load.batches.fetch_add(1, Ordering::Relaxed);
        Self {
            hold: Arc::new(Hold { batch, len, load }),
            slicer,
            left: len,
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left == 0
    }

    pub(super) fn next(&mut self, max_len: usize) -> Option<Run> {
        if self.is_spent() {
            return None;
        }
        let run = (self.slicer).next_run(&self.hold.batch, max_len.min(self.left))?;
        self.left -= run.len;
        Some(run)
    }

    /// Passes over what is left of `request`.
    pub(super) fn skip(&mut self, request: usize) {
        while self
            .slicer
            .peek(&self.hold.batch)
            .is_some_and(|slice| slice.request == request)
            && self.next(usize::MAX).is_some()
        {}
    }
}
