//! The kernel that scatters and gathers short pieces. The driver compiles it, so no toolkit is needed.

use std::{
    ffi::c_void,
    io,
    ptr::{self, NonNull},
    slice,
};

use transport_core::{Device, Error, Result, copy::Piece};

use crate::{driver::Handle, gpu::Gpu};

/// The most entries of one launch.
pub(crate) const TABLE_LEN: usize = 8192;

const PTX: &str = concat!(include_str!("copy_pieces.ptx"), "\0");
/// A block copies one entry at a time, so longer pieces are shared out.
const MAX_ENTRY_LEN: u64 = 32 << 10;
/// Together these keep 256 KiB in flight, which fills the bus and takes few of the GPU's cores.
const MAX_BLOCKS: u32 = 64;
const THREADS: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Handle);

impl Kernel {
    /// Fails unless the kernel copies a small pattern right.
    pub(crate) fn load(gpu: &Gpu) -> Result<Self> {
        const ACTION: &str = "load the copy kernel";
        let (mut module, mut function) = (Handle::default(), Handle::default());
        // SAFETY: both texts end in a zero, and the handles are valid for the calls.
        unsafe {
            gpu.call(ACTION, |it| (it.load_module)(&mut module, PTX.as_ptr()))?;
            let name = c"copy_pieces".as_ptr();
            gpu.call(ACTION, |it| (it.find_function)(&mut function, module, name))?;
        }
        let kernel = Self(function);
        kernel.check(gpu).map(|()| kernel)
    }

    /// What stands in the table for `piece`.
    pub(crate) fn entries(piece: &Piece) -> impl Iterator<Item = Piece> + use<> {
        piece.cut(|_| MAX_ENTRY_LEN)
    }

    /// # Safety
    ///
    /// `table` must be pinned and hold `count` entries, whose ends the GPU reaches in place. All of
    /// that must stay so until the launch has ended.
    pub(crate) unsafe fn launch(
        self,
        gpu: &Gpu,
        stream: Handle,
        mut table: NonNull<Piece>,
        count: usize,
    ) -> Result<()> {
        let mut count = count as u32;
        let blocks = count.min(MAX_BLOCKS);
        let mut arguments: [*mut c_void; 2] = [(&raw mut table).cast(), (&raw mut count).cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the arguments are the kernel's, and the caller vouches for what they name.
        gpu.call("launch the copy kernel", |driver| unsafe {
            (driver.launch)(
                self.0, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra,
            )
        })
    }

    /// Takes each of the kernel's paths, between two halves of some pinned memory.
    fn check(self, gpu: &Gpu) -> Result<()> {
        const HALF: usize = 16 << 10;
        let awkward = [(0, 32, 9000), (9001, 9104, 300), (9600, 9603, 700)];
        let more_than_blocks = (0..MAX_BLOCKS as usize).map(|n| (32 * n, HALF - 16 * (n + 1), 16));
        let pieces: Vec<_> = awkward.into_iter().chain(more_than_blocks).collect();

        let before: Vec<_> = (0..2 * HALF).map(|at| (at % 251) as u8).collect();
        let mut expected = before.clone();
        for &(from, to, len) in &pieces {
            expected.copy_within(from..from + len, HALF + to);
        }

        let start = gpu.allocate_pinned(before.len())?.as_ptr();
        let addr = |offset| (start.expose_provenance() + offset) as u64;
        let pieces = pieces.into_iter().map(|(from, to, len)| Piece {
            from: addr(from),
            to: addr(HALF + to),
            len: len as u64,
        });
        let pieces: Vec<_> = pieces.collect();
        // SAFETY: the pieces lie in the allocation, which is read only after `run` has waited.
        let after = unsafe {
            start.copy_from_nonoverlapping(before.as_ptr(), before.len());
            gpu.run(|stream| stream.copy_by_kernel(gpu, self, &pieces))?;
            slice::from_raw_parts(start, before.len())
        };
        if after != expected {
            let action = format!("use the copy kernel on GPU {}", gpu.index);
            return Err(Error::io(action, io::Error::other("it failed its check")));
        }
        Ok(())
    }
}
