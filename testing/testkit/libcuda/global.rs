//! Memory as a running kernel sees it: that of its device, and what is pinned.

use std::sync::RwLockReadGuard;

use crate::{memory::Space, *};

/// While it lives, nothing is freed or unregistered.
pub(crate) struct Global {
    space: RwLockReadGuard<'static, Space>,
    device: usize,
}

impl Global {
    pub(crate) fn of(device: usize) -> Self {
        let space = memory::space();
        Self { space, device }
    }

    pub(crate) fn load(&self, addr: usize, width: usize) -> Result<u64, Status> {
        require(addr.is_multiple_of(width), MISALIGNED_ADDRESS)?;
        let mut bytes = [0; 8];
        self.walk(addr, width, false, |at, run, len| {
            // SAFETY: the run and the slice both have `len` bytes.
            unsafe { run.copy_to(bytes[at..at + len].as_mut_ptr(), len) };
            Ok(())
        })?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub(crate) fn store(&self, addr: usize, width: usize, value: u64) -> Result<(), Status> {
        let bytes = value.to_le_bytes();
        self.walk(addr, width, true, |at, run, len| {
            // SAFETY: the run and the slice both have `len` bytes.
            unsafe { run.copy_from(bytes[at..at + len].as_ptr(), len) };
            Ok(())
        })
    }

    pub(crate) fn copy(&self, from: usize, to: usize, len: usize) -> Result<(), Status> {
        self.walk(from, len, false, |done, source, len| {
            self.walk(to + done, len, true, |at, target, len| {
                // SAFETY: the target has `len` bytes, and the source at least `at + len`.
                unsafe { target.copy_from(source.add(at), len) };
                Ok(())
            })
        })
    }

    /// Calls `visit(offset, pointer, len)` for each block's part of the range: a kernel, unlike a
    /// copy, may run from one registration into the next.
    fn walk(
        &self,
        addr: usize,
        len: usize,
        writes: bool,
        mut visit: impl FnMut(usize, *mut u8, usize) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let mut done = 0;
        while done < len {
            let at = addr + done;
            let block = self
                .space
                .find(at, 1)
                .ok()
                .flatten()
                .ok_or(ILLEGAL_ADDRESS)?;
            let is_allowed = block.is_visible_to(self.device) && !(writes && block.is_read_only());
            require(is_allowed, ILLEGAL_ADDRESS)?;
            let run = (len - done).min(block.end() - at);
            visit(done, block.pointer(at), run)?;
            done += run;
        }
        Ok(())
    }
}
