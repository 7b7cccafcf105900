//! The way that each GPU's copies take.

use std::fmt;

use memory_cuda::Cuda;
use serde::Serialize;
use transfer_engine::MemoryLocation;

use super::findings::Findings;

#[derive(Debug, Serialize)]
pub(super) struct Gpus(Vec<Gpu>);

#[derive(Debug, Serialize)]
struct Gpu {
    location: String,
    ways: Vec<CopyMethod>,
}

#[derive(Debug, Serialize)]
struct CopyMethod {
    what: &'static str,
    takes: &'static str,
    /// Why it does not take the fastest.
    reason: Option<String>,
}

impl Gpus {
    /// The topology says why there is no GPU, if there is none.
    pub(super) fn examine(findings: &mut Findings) -> Self {
        let gpus = Cuda::load().into_iter().flat_map(|cuda| {
            (0..cuda.device_count()).filter_map(move |gpu| Gpu::examine(cuda, gpu))
        });
        let gpus: Vec<_> = gpus.collect();
        let is_slowed = |gpu: &&Gpu| gpu.ways.iter().any(|way| way.reason.is_some());
        let slowed: Vec<_> = gpus
            .iter()
            .filter(is_slowed)
            .map(|it| &*it.location)
            .collect();
        if !slowed.is_empty() {
            findings.warning(
                format!("some copies of {} take a slower way", slowed.join(", ")),
                "The list of GPUs says why. A driver for CUDA 12.8 or later has every way.",
            );
        }
        Self(gpus)
    }
}

impl Gpu {
    fn examine(cuda: Cuda, gpu: u32) -> Option<Self> {
        const BATCHES: &str = "batched copies";
        const KERNEL: &str = "the copy kernel";
        const SINGLY: &str = "a call each";
        const PINNED: &str = "copied in place, once pinned";
        const BOUNCED: &str = "through pinned buffers";

        let ways = cuda.capabilities(gpu).ok()?;
        let way = |what, works: &transport_core::Result<()>, fastest, next| CopyMethod {
            what,
            takes: if works.is_ok() { fastest } else { next },
            reason: works.as_ref().err().map(ToString::to_string),
        };
        let or_singly = |works: &Result<_, _>, way| if works.is_ok() { way } else { SINGLY };
        Some(Self {
            location: MemoryLocation::Cuda(gpu).to_string(),
            ways: vec![
                way(
                    "long pieces",
                    &ways.batch_copies,
                    BATCHES,
                    or_singly(&ways.kernel, KERNEL),
                ),
                way(
                    "short pieces",
                    &ways.kernel,
                    KERNEL,
                    or_singly(&ways.batch_copies, BATCHES),
                ),
                way("its own shared memory", &ways.pinning, PINNED, BOUNCED),
                way(
                    "another process's",
                    &ways.read_only_pinning,
                    PINNED,
                    BOUNCED,
                ),
                way(
                    "to a GPU of this host",
                    &ways.ipc,
                    "CUDA IPC",
                    "through host memory",
                ),
            ],
        })
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for gpu in &self.0 {
            writeln!(f, "Copies of {}", gpu.location)?;
            for way in &gpu.ways {
                write!(f, "  {}: {}", way.what, way.takes)?;
                match &way.reason {
                    Some(reason) => writeln!(f, " ({reason})")?,
                    None => writeln!(f)?,
                }
            }
        }
        Ok(())
    }
}
