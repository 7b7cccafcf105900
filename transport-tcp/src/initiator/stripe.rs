use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use transport_core::provider::{InFlight, Run, Slicer};

/// What a lane has been given and has not finished with.
#[derive(Debug, Default)]
pub(super) struct QueueDepth {
    bytes: AtomicUsize,
    batches: AtomicUsize,
}

impl QueueDepth {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn batches(&self) -> usize {
        self.batches.load(Ordering::Relaxed)
    }
}

/// One lane's part of a batch. It counts towards the lane's queue depth for as long as it lasts.
#[derive(Debug)]
pub(super) struct Stripe {
    pub(super) batch: InFlight,
    len: usize,
    depth: Arc<QueueDepth>,
}

impl Drop for Stripe {
    fn drop(&mut self) {
        // This comes before the batch is let go, so its caller's next one finds the lane free.
        self.depth.bytes.fetch_sub(self.len, Ordering::Relaxed);
        self.depth.batches.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What is left to frame of a stripe.
#[derive(Debug)]
pub(super) struct StripeCursor {
    pub(super) stripe: Arc<Stripe>,
    slicer: Slicer,
    left: usize,
}

impl StripeCursor {
    /// The `len` bytes from where `slicer` stands.
    pub(super) fn new(batch: InFlight, slicer: Slicer, len: usize, depth: Arc<QueueDepth>) -> Self {
        depth.bytes.fetch_add(len, Ordering::Relaxed);
        depth.batches.fetch_add(1, Ordering::Relaxed);
        Self {
            stripe: Arc::new(Stripe { batch, len, depth }),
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
        let run = (self.slicer).next_run(&self.stripe.batch, max_len.min(self.left))?;
        self.left -= run.len;
        Some(run)
    }

    /// Passes over what is left of `request`.
    pub(super) fn skip(&mut self, request: usize) {
        while self
            .slicer
            .peek(&self.stripe.batch)
            .is_some_and(|slice| slice.request == request)
            && self.next(usize::MAX).is_some()
        {}
    }
}
