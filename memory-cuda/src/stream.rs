//! Copying a list of pieces on a stream of the library's own, in the fastest way that works.

use std::{num::NonZero, ptr::NonNull, sync::OnceLock, thread};

use parking_lot::Mutex;
use tracing::warn;
use transport_core::{Device, Error, OtherEnd, Result, copy::Piece};

use crate::{
    driver::{
        Driver, EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING, HIGHEST_PRIORITY, Handle,
        STREAM_NON_BLOCKING,
    },
    gpu::Gpu,
    kernel::{Kernel, TABLE_LEN},
};

/// The copy engine moves shorter pieces at a tenth of the bus's speed.
const MIN_BATCHED_LEN: u64 = 32 << 10;
/// A piece of this length is worth a call of its own.
const MIN_LONE_LEN: u64 = 4 << 20;
/// Drivers have crashed on about 52,000.
const MAX_BATCH_PIECES: usize = 8192;

/// What the copies of one GPU share.
#[derive(Debug, Default)]
pub(crate) struct Streams {
    /// As many as threads have copied at once.
    idle: Mutex<Vec<Stream>>,
    warmed_up: OnceLock<()>,
    kernel: OnceLock<Result<Kernel>>,
    batch_refusal: OnceLock<Error>,
}

/// It does not wait for the application's default stream, nor hold that up. It is never destroyed.
#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) handle: Handle,
    /// Unlike the stream, this can be waited for without spinning.
    end: Handle,
    /// The address of the pinned table that tells the kernel what to copy.
    table: Option<NonZero<usize>>,
}

impl Gpu {
    /// Has `enqueue` put work on a stream, and returns once the GPU has done it.
    pub(crate) fn run(&self, enqueue: impl FnOnce(&mut Stream) -> Result<()>) -> Result<()> {
        let idle = self.streams.idle.lock().pop();
        let mut stream = idle.map_or_else(|| Stream::new(self), Ok)?;
        let (enqueued, ended) = (enqueue(&mut stream), stream.wait(self));
        self.streams.idle.lock().push(stream);
        enqueued.and(ended)
    }

    /// # Safety
    ///
    /// As for [`Device::copy`].
    pub(crate) unsafe fn copy_pieces(&self, pieces: &[Piece], other: OtherEnd) -> Result<()> {
        let is_many = pieces.len() > 1 && other != OtherEnd::Pageable;
        let can_batch = is_many && self.batching().is_ok();
        let is_for_kernel = |piece: &Piece| match other {
            OtherEnd::Pinned if can_batch => piece.len < MIN_BATCHED_LEN,
            _ => is_many && piece.len < MIN_LONE_LEN,
        };
        let (short, long): (Vec<_>, Vec<_>) = pieces.iter().copied().partition(is_for_kernel);
        let kernel = (!short.is_empty()).then(|| self.kernel().ok()).flatten();
        // SAFETY: the caller vouches for the pieces, and `run` waits for their end.
        self.run(|stream| unsafe {
            match kernel.filter(|_| stream.table(self).is_ok()) {
                Some(kernel) => {
                    stream.copy_by_engine(self, &long, can_batch)?;
                    stream.copy_by_kernel(self, kernel, &short)
                }
                None => stream.copy_by_engine(self, pieces, can_batch),
            }
        })
    }

    /// Has the kernel loaded in the background. That compiles it and may wait for the whole GPU,
    /// which is better done while the application starts than in its first transfer.
    pub(crate) fn warm_up(&'static self) {
        self.streams.warmed_up.get_or_init(|| {
            let loader = thread::Builder::new().name("kvferry-ptx".into());
            drop(loader.spawn(|| self.kernel()));
        });
    }

    /// The kernel, which is loaded and checked once.
    pub(crate) fn kernel(&self) -> Result<Kernel> {
        let tell = |error: &Error| warn!("the copy engine takes short pieces too: {error}");
        let load = || Kernel::load(self).inspect_err(tell);
        self.streams.kernel.get_or_init(load).clone()
    }

    /// Why the driver does not copy many pieces in one call, if that is known.
    pub(crate) fn batching(&self) -> Result<()> {
        if let Err(lack) = self.driver.batching() {
            self.stop_batching(lack);
        }
        self.streams
            .batch_refusal
            .get()
            .cloned()
            .map_or(Ok(()), Err)
    }

    fn stop_batching(&self, error: Error) {
        self.streams.batch_refusal.get_or_init(|| {
            warn!("the copy kernel takes long pieces too: {error}");
            error
        });
    }
}

impl Stream {
    fn new(gpu: &Gpu) -> Result<Self> {
        let mut handle = Handle::default();
        // The kernel is short, and should not queue behind the application's long ones.
        // SAFETY: `handle` is valid for the call.
        gpu.call("create a stream", |driver| unsafe {
            (driver.create_stream)(&mut handle, STREAM_NON_BLOCKING, HIGHEST_PRIORITY)
        })?;
        Ok(Self {
            handle,
            end: gpu.create_event(EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)?,
            table: None,
        })
    }

    /// Nothing is running on the stream afterwards, whatever the result.
    fn wait(&self, gpu: &Gpu) -> Result<()> {
        // SAFETY: neither the stream nor the event is ever destroyed.
        gpu.call("copy", |driver| unsafe {
            match (driver.record_event)(self.end, self.handle).is_success() {
                true => (driver.synchronize_event)(self.end),
                false => (driver.synchronize_stream)(self.handle),
            }
        })
    }

    /// # Safety
    ///
    /// The GPU must reach both ends of each piece in place, until the stream has been waited for.
    pub(crate) unsafe fn copy_by_kernel(
        &mut self,
        gpu: &Gpu,
        kernel: Kernel,
        pieces: &[Piece],
    ) -> Result<()> {
        let table = self.table(gpu)?;
        let entries: Vec<_> = pieces.iter().flat_map(Kernel::entries).collect();
        for (round, entries) in entries.chunks(TABLE_LEN).enumerate() {
            if round > 0 {
                self.wait(gpu)?;
            }
            // SAFETY: the table has room and no launch is using it, and the caller vouches for the
            // pieces.
            unsafe {
                (table.as_ptr()).copy_from_nonoverlapping(entries.as_ptr(), entries.len());
                kernel.launch(gpu, self.handle, table, entries.len())?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The pieces must stay valid until the stream has been waited for.
    unsafe fn copy_by_engine(&self, gpu: &Gpu, pieces: &[Piece], can_batch: bool) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        let copy_one = |piece: &Piece| unsafe {
            gpu.call("copy", |driver| {
                (driver.copy)(piece.to, piece.from, piece.len as usize, self.handle)
            })
        };
        pieces.chunks(MAX_BATCH_PIECES).try_for_each(|pieces| {
            if !can_batch || pieces.len() == 1 {
                return pieces.iter().try_for_each(copy_one);
            }
            // SAFETY: as above.
            let batch = |driver: &Driver| unsafe { driver.copy_batch(pieces, self.handle) };
            gpu.call("copy a batch", batch).or_else(|refusal| {
                // If this fails too, it was not the batch that the driver minded.
                pieces.iter().try_for_each(copy_one)?;
                gpu.stop_batching(refusal);
                Ok(())
            })
        })
    }

    fn table(&mut self, gpu: &Gpu) -> Result<NonNull<Piece>> {
        let table = match self.table {
            Some(table) => table,
            None => (gpu.allocate_pinned(TABLE_LEN * size_of::<Piece>())?).expose_provenance(),
        };
        self.table = Some(table);
        Ok(NonNull::with_exposed_provenance(table))
    }
}
