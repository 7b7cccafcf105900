//! Makes and undoes the devices' registrations, many at a time.

use std::{
    io,
    num::NonZero,
    ops::Range,
    os::fd::AsFd,
    slice,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
    thread,
    time::Instant,
};

use transport_core::{DmaBuf, Error, MemoryLocation, Region, Result};

use super::{pages, pool::Pool};
use crate::{
    GpuRegistration, RdmaConfig, RegistrationMode,
    device::{Device, Keys, MemoryRegion},
};

/// More threads than this only contend for the address space's locks.
const MAX_CPUS: usize = 32;
/// The work that pays for starting a thread.
const NANOS_PER_THREAD: u64 = 250_000;
/// Rough speeds of one thread. They only decide whether a small call gets helpers.
const FAULTED_BYTES_PER_NANO: u64 = 4;
const PINNED_BYTES_PER_NANO: u64 = 64;

/// What each way to register GPU memory needs.
const PEER_MEMORY: &str = "load the nvidia-peermem module";
const DMA_BUF: &str = "install NVIDIA's open kernel modules on Linux 5.12 or later";

/// One chunk on one device. Dropping it deregisters.
pub(super) type DeviceRegion = Box<dyn MemoryRegion>;

#[derive(Debug)]
pub(crate) struct Chunk {
    pub range: Range<u64>,
    pub location: MemoryLocation,
    /// By NIC.
    pub keys: Vec<CurrentKeys>,
}

/// A chunk's keys on one device. A reset replaces them, also for the work that is queued.
#[derive(Debug, Default)]
pub(crate) struct CurrentKeys {
    local: AtomicU32,
    remote: AtomicU32,
}

// No connection is made on a device while its keys change, which orders these accesses.
impl CurrentKeys {
    fn new(keys: Keys) -> Self {
        let current = Self::default();
        current.set(keys);
        current
    }

    pub(crate) fn local(&self) -> u32 {
        self.local.load(Ordering::Relaxed)
    }

    pub(crate) fn remote(&self) -> u32 {
        self.remote.load(Ordering::Relaxed)
    }

    pub(super) fn set(&self, keys: Keys) {
        self.local.store(keys.local, Ordering::Relaxed);
        self.remote.store(keys.remote, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub(super) struct Registrar {
    devices: Vec<Arc<dyn Device>>,
    chunk_bytes: u64,
    mode: RegistrationMode,
    gpu_registration: GpuRegistration,
    cpus: usize,
    pool: Pool,
    registering: CallLatency,
    deregistering: CallLatency,
}

impl Registrar {
    pub(super) fn new(devices: Vec<Arc<dyn Device>>, config: &RdmaConfig) -> Self {
        let limits = devices.iter().map(|nic| nic.limits().max_region_bytes);
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let cpus = cpus.min(MAX_CPUS);
        Self {
            chunk_bytes: limits.fold(config.max_region_bytes, u64::min).max(1),
            mode: config.registration,
            gpu_registration: config.gpu_registration,
            cpus,
            // A call spends much of its time waiting for firmware, so each device can use a thread.
            pool: Pool::new(cpus.max(devices.len())),
            registering: CallLatency::default(),
            deregistering: CallLatency::default(),
            devices,
        }
    }

    /// Registers all `regions` on all devices, or leaves none registered.
    pub(super) fn register(
        &self,
        regions: &[Region],
    ) -> Result<Vec<(Vec<Chunk>, Vec<DeviceRegion>)>> {
        self.fault_in(regions);
        let bytes = regions.iter().map(|region| region.len() as u64).sum();
        let calls = regions.iter().flat_map(|region| self.calls(region));
        let slots: Vec<OnceLock<DeviceRegion>> = calls.clone().map(|_| OnceLock::new()).collect();
        let failure = OnceLock::new();
        let jobs = calls.zip(&slots).take_while(|_| failure.get().is_none());
        self.call_devices(
            &self.registering,
            slots.len(),
            bytes,
            jobs,
            |(call, slot)| match call.make() {
                Ok(handle) => drop(slot.set(handle)),
                Err(error) => drop(failure.set(error)),
            },
        );

        let mut handles = slots.into_iter().filter_map(OnceLock::into_inner);
        if let Some(error) = failure.into_inner() {
            self.deregister(handles.collect(), bytes);
            return Err(error);
        }
        let nics = self.devices.len();
        let of_region = |region: &Region| {
            let ranges = self.chunk_ranges(region);
            let handles: Vec<_> = handles
                .by_ref()
                .take(ranges.clone().count() * nics)
                .collect();
            let chunks = ranges
                .zip(handles.chunks(nics))
                .map(|(range, handles)| Chunk {
                    location: region.locate(range.clone()),
                    range,
                    keys: handles
                        .iter()
                        .map(|it| CurrentKeys::new(it.keys()))
                        .collect(),
                });
            (chunks.collect(), handles)
        };
        Ok(regions.iter().map(of_region).collect())
    }

    /// Registers each chunk of `regions` on the device at `nic`, and gives the result to `replace`,
    /// with the region's value and the chunk's index. Stops at the first error.
    pub(super) fn register_again<T: Sync>(
        &self,
        nic: usize,
        regions: &[(Region, T)],
        replace: impl Fn(&T, usize, DeviceRegion) + Sync,
    ) -> Result<()> {
        let calls = regions.iter().flat_map(|(region, value)| {
            let on_nic = self.calls(region).skip(nic).step_by(self.devices.len());
            on_nic.enumerate().map(move |(at, call)| (value, at, call))
        });
        let threads = self.threads(calls.clone().count(), u64::MAX);
        let failure = OnceLock::new();
        let calls = calls.take_while(|_| failure.get().is_none());
        self.pool
            .run(threads, calls, |(value, at, call)| match call.make() {
                Ok(handle) => replace(value, at, handle),
                Err(error) => drop(failure.set(error)),
            });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Deregisters `handles`, which are of regions of `bytes` in all.
    pub(super) fn deregister(&self, handles: Vec<DeviceRegion>, bytes: u64) {
        self.call_devices(
            &self.deregistering,
            handles.len(),
            bytes,
            handles.into_iter(),
            drop,
        );
    }

    fn fault_in(&self, regions: &[Region]) {
        let shares = || pages::shares(regions);
        let bytes: u64 = shares().map(|share| share.end - share.start).sum();
        let threads = self.threads(shares().count(), bytes / FAULTED_BYTES_PER_NANO);
        // Pages that are pinned can no longer be made huge.
        let shared = regions.iter().filter(|it| it.shared_file().is_some());
        for region in shared {
            let prepare = |it: Range<u64>| region.prepare(it.start, (it.end - it.start) as usize);
            let shares = pages::shares(slice::from_ref(region));
            self.pool.run(threads.min(self.cpus), shares, prepare);
        }
        // One thread would gain nothing on the first device.
        if let threads @ 2.. = threads.min(self.cpus) {
            self.pool.run(threads, shares(), pages::fault_in);
        }
    }

    fn call_devices<J: Send>(
        &self,
        latency: &CallLatency,
        count: usize,
        bytes: u64,
        jobs: impl Iterator<Item = J> + Send,
        call: impl Fn(J) + Sync,
    ) {
        let for_pages = bytes / PINNED_BYTES_PER_NANO * self.devices.len() as u64;
        let for_calls = latency
            .0
            .load(Ordering::Relaxed)
            .saturating_mul(count as u64);
        let threads = self.threads(count, for_calls.saturating_add(for_pages));
        let quickest = CallLatency::default();
        self.pool.run(threads, jobs, |job| {
            let started = Instant::now();
            call(job);
            (quickest.0).fetch_min(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        });
        if count > 0 {
            latency.0.store(quickest.0.into_inner(), Ordering::Relaxed);
        }
    }

    /// How many threads to ask for, for `jobs` that would take one thread about `nanos`.
    fn threads(&self, jobs: usize, nanos: u64) -> usize {
        match self.mode {
            RegistrationMode::Automatic => (nanos / NANOS_PER_THREAD).min(jobs as u64) as usize,
            RegistrationMode::Sequential => 1,
            RegistrationMode::Parallel => jobs,
        }
    }

    /// Chunk by chunk, so that calls that run together go to different devices.
    fn calls<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = Call<'a>> + Clone + Send {
        let export = Arc::<OnceLock<_>>::default();
        self.chunk_ranges(region).flat_map(move |chunk| {
            let export = export.clone();
            self.devices.iter().map(move |device| Call {
                device: &**device,
                region,
                chunk: chunk.clone(),
                gpu_registration: self.gpu_registration,
                export: export.clone(),
            })
        })
    }

    /// A chunk ends with its stripe, so that it lies on one NUMA node.
    fn chunk_ranges(&self, region: &Region) -> impl Iterator<Item = Range<u64>> + Clone + Send {
        let (addr, stripe) = (region.addr(), region.stripe_len() as u64);
        pages::cut(region, move |start| {
            start + self.chunk_bytes.min(stripe - (start - addr) % stripe)
        })
    }
}

/// The nanoseconds of the quickest device call of the latest batch, which is what a call costs
/// whatever its size and the machine's load. Until there has been one, calls are taken to be slow.
#[derive(Debug)]
struct CallLatency(AtomicU64);

impl Default for CallLatency {
    fn default() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }
}

/// One chunk to register on one device.
struct Call<'a> {
    device: &'a dyn Device,
    region: &'a Region,
    chunk: Range<u64>,
    gpu_registration: GpuRegistration,
    /// Made by the first call that needs it and closed with the region's last, so a batch holds few.
    export: Arc<OnceLock<Result<DmaBuf>>>,
}

impl Call<'_> {
    fn make(&self) -> Result<DeviceRegion> {
        let register = |dma_buf| (self.device).register(self.region, self.chunk.clone(), dma_buf);
        let Some(memory) = self.region.device() else {
            return register(None).map_err(|cause| match cause.kind() {
                io::ErrorKind::OutOfMemory => self.refusal(" (is `ulimit -l` high enough?)", cause),
                _ => self.refusal("", cause),
            });
        };
        let as_peer_memory = || register(None);
        let as_dma_buf = || match self.export.get_or_init(|| memory.dma_buf()) {
            Ok(export) => {
                let offset = export.offset + (self.chunk.start - self.region.addr());
                register(Some((export.fd.as_fd(), offset)))
            }
            Err(error) => Err(io::Error::other(error.clone())),
        };
        let made = match self.gpu_registration {
            GpuRegistration::PeerMemory => as_peer_memory().map_err(|why| {
                format!("as peer memory, the only way allowed: {why}; {PEER_MEMORY}")
            }),
            GpuRegistration::DmaBuf => as_dma_buf()
                .map_err(|why| format!("as a dma-buf, the only way allowed: {why}; {DMA_BUF}")),
            GpuRegistration::Automatic => as_peer_memory().or_else(|first| {
                as_dma_buf().map_err(|why| {
                    format!(
                        "as a dma-buf: {why}; as peer memory: {first}; {DMA_BUF}, or {PEER_MEMORY}"
                    )
                })
            }),
        };
        made.map_err(|why| self.refusal("", io::Error::other(why)))
    }

    fn refusal(&self, hint: &str, cause: io::Error) -> Error {
        let (addr, len) = (self.chunk.start, self.chunk.end - self.chunk.start);
        let device = self.device.name();
        let action = format!("register {len} bytes at {addr:#x} on {device}{hint}");
        Error::io(action, cause)
    }
}
