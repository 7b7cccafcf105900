//! The buffers of a run: one for each GPU asked for, or else one for each NUMA node.

use std::ops::Range;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use memory_cuda::Cuda;
use tracing::info;
use transfer_engine::{Access, Buffer, Engine, Memory, MemoryLocation, SegmentDescriptor};
use transport_core::Topology;

use super::Args;
use crate::pattern;

/// What Mooncake fills its buffers with.
const FILL: u8 = 0xCC;

/// Allocates and registers `len` bytes in each place, but in no more than `most` places.
pub(super) async fn allocate(
    args: &Args,
    engine: &Engine,
    len: usize,
    access: Access,
    most: usize,
) -> Result<Vec<Buffer>> {
    let mut buffers = Vec::new();
    for place in places(args)?.into_iter().take(most) {
        let memory = match (place.allocate(len)?, access) {
            (memory, Access::Local) => memory,
            (memory, _) => engine.make_public(memory),
        };
        let mut buffer = Buffer::new(memory, access);
        let location = buffer.region().location();
        info!("allocated {} on {location}", ByteSize(len as u64));
        if args.init_mem && !matches!(location, MemoryLocation::Cuda(_)) {
            // Untouched host pages all read as one cached page, which would flatter the figures.
            pattern::flood(&mut buffer, FILL)?;
        }
        buffers.push(buffer);
    }
    let regions: Vec<_> = buffers
        .iter()
        .map(|buffer| buffer.region().clone())
        .collect();
    engine.register(&regions).await?;
    Ok(buffers)
}

/// The target's buffers. One that RDMA had to register in chunks counts once.
pub(super) fn offered(descriptor: &SegmentDescriptor) -> Vec<Range<u64>> {
    let mut ranges = Vec::<Range<u64>>::new();
    for buffer in &descriptor.buffers {
        let end = buffer.addr.saturating_add(buffer.length);
        match ranges.last_mut() {
            Some(last) if buffer.continues => last.end = end,
            _ => ranges.push(buffer.addr..end),
        }
    }
    ranges
}

enum BufferLocation {
    Anywhere,
    Node(u32),
    Gpu(Cuda, u32),
}

impl BufferLocation {
    fn allocate(&self, len: usize) -> Result<Memory> {
        Ok(match self {
            Self::Anywhere => Memory::allocate(len)?,
            Self::Node(node) => Memory::allocate_on(len, *node)?,
            Self::Gpu(cuda, gpu) => cuda.allocate(*gpu, len)?,
        })
    }
}

fn places(args: &Args) -> Result<Vec<BufferLocation>> {
    if !args.use_vram {
        let nodes = Topology::discover().numa_nodes();
        return Ok(match nodes.is_empty() {
            true => vec![BufferLocation::Anywhere],
            false => nodes.into_iter().map(BufferLocation::Node).collect(),
        });
    }
    let cuda = Cuda::load().context("--use_vram needs a GPU")?;
    let gpus = u32::try_from(args.gpu_id).map_or(0..cuda.device_count(), |gpu| gpu..gpu + 1);
    Ok(gpus.map(|gpu| BufferLocation::Gpu(cuda, gpu)).collect())
}
