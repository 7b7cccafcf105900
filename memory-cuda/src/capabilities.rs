use transport_core::{
    Access, Buffer, Device, Error, Memory, OtherEnd, Region, Result, copy::Piece,
    provider::map_shared,
};

use crate::{gpu::Gpu, memory::GpuMemory};

const TRIAL_LEN: usize = 128 << 10;

/// Which of the fast ways to copy a GPU has, and why it lacks the others.
#[derive(Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// Long pieces go to the copy engine many in a call. Else the kernel takes them.
    pub batch_copies: Result<()>,
    /// A kernel scatters and gathers short pieces. Else the copy engine takes them.
    pub kernel: Result<()>,
    /// This process's own shared memory is copied in place. Else it passes through pinned buffers.
    pub pinning: Result<()>,
    /// The same, for the memory that another process lends.
    pub read_only_pinning: Result<()>,
    /// Memory can be handed to another process's GPU. Else such transfers pass through the host.
    pub ipc: Result<()>,
}

impl Capabilities {
    pub(crate) fn probe(gpu: &'static Gpu) -> Self {
        let shared = share();
        Self {
            batch_copies: try_batch(gpu),
            kernel: gpu.kernel().map(drop),
            pinning: shared.clone().and_then(|it| try_pin(gpu, &it, true)),
            read_only_pinning: shared.and_then(|it| try_pin(gpu, &view(&it)?, false)),
            ipc: gpu.allocate_exported(TRIAL_LEN).map(drop),
        }
    }
}

fn try_batch(gpu: &'static Gpu) -> Result<()> {
    let target = GpuMemory::allocate(gpu, TRIAL_LEN)?;
    let target = Buffer::new(Memory::on_device(target)?, Access::Local);
    let whole = Piece {
        from: gpu.allocate_pinned(TRIAL_LEN)?.as_ptr().expose_provenance() as u64,
        to: target.addr(),
        len: TRIAL_LEN as u64,
    };
    let halves: Vec<_> = whole.cut(|_| whole.len / 2).collect();
    // SAFETY: the pieces lie in the two allocations, which nothing else knows of.
    unsafe { gpu.copy(&halves, OtherEnd::Pinned) }?;
    gpu.batching()
}

fn try_pin(gpu: &Gpu, region: &Region, is_writable: bool) -> Result<()> {
    // SAFETY: the region outlasts the pin, and nothing copies it.
    unsafe {
        gpu.pin(region.addr(), region.len(), is_writable)?;
        gpu.unpin(region.addr());
    }
    Ok(())
}

fn share() -> Result<Region> {
    let mut memory = Memory::allocate(TRIAL_LEN)?;
    memory.share()?;
    Ok(Buffer::new(memory, Access::Local).region().clone())
}

fn view(shared: &Region) -> Result<Region> {
    let file = shared.shared_file().expect("it was shared");
    map_shared(file, shared.len()).map_err(|cause| Error::io("map shared memory", cause))
}
