//! Which calls reach the devices, and how many at once.

use std::{
    collections::HashSet,
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use te_testkit::{TIMEOUT, assert_pattern, eventually, pattern};
use transport_core::{
    Access, Buffer, DeviceMemory, DmaBuf, Error, Memory, MemoryLocation, Region, Result,
    copy::DeviceQueue, eligible_numa_nodes,
};

use super::{Registry, pages};
use crate::{
    GpuRegistration, RdmaConfig,
    RegistrationMode::{self, Automatic, Parallel, Sequential},
    device::null::{MemoryCall, NullDevice},
};

const NICS: usize = 8;
const MIB: usize = 1 << 20;
const GPU_ADDR: u64 = 0x7000_0000_0000;
const GPU_OFFSET: u64 = 8192;

/// A registry of chunks of 1 MiB, whose devices leave each call to `answer`.
fn registry(
    mode: RegistrationMode,
    answer: impl Fn(usize, MemoryCall) -> io::Result<()> + Send + Sync + 'static,
) -> Registry {
    registry_for_gpus(mode, GpuRegistration::Automatic, answer)
}

fn registry_for_gpus(
    mode: RegistrationMode,
    gpu_registration: GpuRegistration,
    answer: impl Fn(usize, MemoryCall) -> io::Result<()> + Send + Sync + 'static,
) -> Registry {
    let answer = Arc::new(answer);
    let devices = (0..NICS).map(|nic| {
        let answer = answer.clone();
        Arc::new(NullDevice::new(nic, move |call| answer(nic, call))) as _
    });
    let config = RdmaConfig {
        registration: mode,
        gpu_registration,
        max_region_bytes: MIB as u64,
        ..RdmaConfig::default()
    };
    Registry::new(devices.collect(), &config)
}

fn regions(count: usize, len: usize) -> Vec<Region> {
    let allocate = |_| Buffer::allocate(len, Access::ReadWrite).unwrap();
    (0..count).map(|i| allocate(i).region().clone()).collect()
}

async fn come_and_go(registry: &Registry, regions: &[Region]) {
    registry.register(regions).unwrap();
    drop(registry.withdraw(regions).await.unwrap());
}

/// No call returns before seven others have come, so eight take the time of one at any load.
#[tokio::test]
async fn eight_slow_devices_take_the_time_of_one() {
    for mode in [Automatic, Parallel] {
        let arrived = Arc::new(AtomicUsize::new(0));
        let counter = arrived.clone();
        let registry = registry(mode, move |_, _| {
            let all = (counter.fetch_add(1, SeqCst) + 1).next_multiple_of(NICS);
            eventually(TIMEOUT, || counter.load(SeqCst) >= all);
            thread::sleep(Duration::from_millis(1));
            Ok(())
        });
        for _ in 0..2 {
            come_and_go(&registry, &regions(1, 4096)).await;
        }
        assert_eq!(arrived.load(SeqCst), 4 * NICS);
    }
}

#[tokio::test]
async fn sequential_mode_and_quick_devices_get_no_helpers() {
    for (mode, regions) in [
        (Sequential, regions(4, 8 * MIB)),
        (Automatic, regions(1, 64)),
    ] {
        let threads = Arc::new(Mutex::new(HashSet::new()));
        let seen = threads.clone();
        let registry = registry(mode, move |_, _| {
            seen.lock().insert(thread::current().id());
            Ok(())
        });
        if mode == Automatic {
            come_and_go(&registry, &regions).await;
            threads.lock().clear();
        }
        for _ in 0..20 {
            come_and_go(&registry, &regions).await;
        }
        assert_eq!(*threads.lock(), [thread::current().id()].into());
    }
}

#[test]
fn a_refusal_anywhere_in_a_batch_undoes_all_of_it() {
    for mode in [Automatic, Sequential, Parallel] {
        let (regions, held) = (regions(3, 8 * MIB), Arc::new(AtomicUsize::new(0)));
        let (fifth, counter) = (regions[1].addr() + 4 * MIB as u64, held.clone());
        let registry = registry(mode, move |nic, call| {
            match call {
                MemoryCall::Register { addr } if (nic, addr) == (5, fifth) => {
                    return Err(io::Error::other("no room"));
                }
                MemoryCall::Deregister => counter.fetch_sub(1, SeqCst),
                _ => counter.fetch_add(1, SeqCst),
            };
            Ok(())
        });
        let error = registry.register(&regions).unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("{fifth:#x} on null5: no room")),
            "{error}"
        );
        assert_eq!((held.load(SeqCst), registry.buffers().len()), (0, 0));

        let twice = [regions[0].clone(), regions[0].clone()];
        assert!(matches!(
            registry.register(&twice),
            Err(Error::Overlap { .. })
        ));
        assert_eq!((held.load(SeqCst), registry.buffers().len()), (0, 0));
    }
}

#[test]
fn a_device_that_refuses_memory_after_a_reset_is_not_given_the_rest() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let registry = registry(Sequential, move |_, call| match call {
        MemoryCall::Register { .. } if counter.fetch_add(1, SeqCst) >= 4 * NICS => {
            Err(io::Error::other("no room"))
        }
        _ => Ok(()),
    });
    registry.register(&regions(4, 64)).unwrap();
    registry.register_again(0).unwrap_err();
    assert_eq!(calls.load(SeqCst), 4 * NICS + 1);
}

#[test]
fn keys_are_found_while_a_device_is_busy() {
    let (regions, stage) = (regions(2, 64), Arc::new(AtomicUsize::new(0)));
    let (slow, gate) = (regions[1].addr(), stage.clone());
    let registry = registry(Automatic, move |_, call| {
        if call == (MemoryCall::Register { addr: slow }) {
            gate.fetch_max(1, SeqCst);
            eventually(TIMEOUT, || gate.load(SeqCst) == 2);
        }
        Ok(())
    });
    registry.register(&regions[..1]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| registry.register(&regions[1..]).unwrap());
        eventually(TIMEOUT, || stage.load(SeqCst) == 1);
        assert!(registry.with_keys(|keys| keys(&regions[0]).is_ok() && keys(&regions[1]).is_err()));
        stage.store(2, SeqCst);
    });
}

#[test]
fn faulting_in_reaches_every_page_and_changes_no_byte() {
    let mut buffer = Buffer::allocate(9 * MIB + 1, Access::Local).unwrap();
    pattern(1, 0, &mut buffer.bytes_mut().unwrap()[..100]);
    pages::shares(&[buffer.region().clone()]).for_each(pages::fault_in);

    let (map, page) = (
        File::open("/proc/self/pagemap").unwrap(),
        rustix::param::page_size(),
    );
    let mut entries = vec![[0; 8]; buffer.len().div_ceil(page)];
    let first = buffer.addr() / page as u64;
    map.read_exact_at(entries.as_flattened_mut(), 8 * first)
        .unwrap();
    let is_present = |entry: &[u8; 8]| u64::from_ne_bytes(*entry) >> 63 == 1;
    assert!(entries.iter().all(is_present));
    let (written, rest) = buffer.bytes().unwrap().split_at(100);
    assert_pattern(1, 0, written);
    assert!(rest == vec![0; rest.len()]);
}

#[test]
fn device_memory_is_exported_once_and_each_nic_takes_it_as_it_can() {
    let (region, exports) = Gpu::region(true);
    assert_eq!(pages::shares(std::slice::from_ref(&region)).count(), 0);
    let calls = Arc::new(Mutex::new(HashSet::new()));
    let seen = calls.clone();
    let registry = registry(Parallel, move |nic, call| {
        if nic != 0 && matches!(call, MemoryCall::Register { .. }) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        seen.lock().insert((nic, call));
        Ok(())
    });
    registry.register(&[region]).unwrap();

    let expected = (0..NICS).flat_map(|nic| {
        [0, MIB as u64].map(|start| match (nic, GPU_ADDR + start, GPU_OFFSET + start) {
            (0, addr, _) => (nic, MemoryCall::Register { addr }),
            (_, addr, offset) => (nic, MemoryCall::RegisterDmaBuf { addr, offset }),
        })
    });
    assert_eq!(*calls.lock(), expected.collect());
    assert_eq!(exports.load(SeqCst), 1);
}

#[test]
fn peer_memory_comes_first_and_needs_no_export() {
    let (registry, (region, exports)) = (registry(Automatic, |_, _| Ok(())), Gpu::region(true));
    registry.register(&[region]).unwrap();
    assert_eq!((registry.buffers().len(), exports.load(SeqCst)), (2, 0));
}

#[test]
fn a_way_that_was_chosen_for_device_memory_is_the_only_one_tried() {
    for (way, is_dma_buf, remedy) in [
        (GpuRegistration::PeerMemory, false, "nvidia-peermem"),
        (GpuRegistration::DmaBuf, true, "open kernel modules"),
    ] {
        let register_where = |dma_bufs_work: bool| {
            let registry = registry_for_gpus(Automatic, way, move |_, call| {
                let works = matches!(call, MemoryCall::RegisterDmaBuf { .. }) == dma_bufs_work;
                works.then_some(()).ok_or(io::ErrorKind::Unsupported.into())
            });
            registry.register(&[Gpu::region(true).0])
        };
        register_where(is_dma_buf).unwrap();
        let error = register_where(!is_dma_buf).unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
fn a_chunk_ends_with_its_stripe_and_names_the_node_that_it_is_found_on() {
    let (node, config) = (eligible_numa_nodes()[0], RdmaConfig::default());
    let registry = Registry::new(vec![Arc::new(NullDevice::new(0, |_| Ok(())))], &config);
    let memory = Memory::allocate(5 * MIB).unwrap().spread(&[node]).unwrap();
    let mut buffer = Buffer::new(memory, Access::ReadWrite);
    buffer.copy_in(0, &vec![1; 5 * MIB]).unwrap();
    registry.register(&[buffer.region().clone()]).unwrap();

    let chunks = registry.buffers().into_iter();
    let chunks: Vec<_> = chunks.map(|it| (it.length >> 20, it.name)).collect();
    assert_eq!(chunks, [2, 2, 1].map(|mib| (mib, format!("cpu:{node}"))));
}

#[test]
fn device_memory_that_no_way_takes_gets_both_reasons_and_the_remedy() {
    let registry = registry(Automatic, |_, call| match call {
        MemoryCall::RegisterDmaBuf { .. } => Err(io::Error::other("no import")),
        _ => Err(io::Error::other("bad address")),
    });
    for (can_export, reason) in [(true, "no import"), (false, "no export")] {
        let error = registry.register(&[Gpu::region(can_export).0]).unwrap_err();
        let both = format!("as a dma-buf: {reason}; as peer memory: bad address; install");
        let error = error.to_string();
        assert!(
            error.contains(&both) && error.contains("nvidia-peermem"),
            "{error}"
        );
    }
}

/// Two chunks at an address where nothing is mapped.
#[derive(Debug)]
struct Gpu {
    can_export: bool,
    exports: Arc<AtomicUsize>,
}

impl Gpu {
    fn region(can_export: bool) -> (Region, Arc<AtomicUsize>) {
        let exports = Arc::<AtomicUsize>::default();
        let gpu = Self {
            can_export,
            exports: exports.clone(),
        };
        let buffer = Buffer::new(Memory::on_device(gpu).unwrap(), Access::ReadWrite);
        (buffer.region().clone(), exports)
    }
}

// SAFETY: it is given only to devices that touch no memory.
unsafe impl DeviceMemory for Gpu {
    fn addr(&self) -> u64 {
        GPU_ADDR
    }

    fn len(&self) -> usize {
        2 * MIB
    }

    fn location(&self) -> MemoryLocation {
        MemoryLocation::Any
    }

    fn pci_address(&self) -> Option<&str> {
        None
    }

    fn queue(&self) -> &'static DeviceQueue {
        panic!("registration copied the device's memory");
    }

    fn dma_buf(&self) -> Result<DmaBuf> {
        self.exports.fetch_add(1, SeqCst);
        match self.can_export {
            true => Ok(DmaBuf::new(
                File::open("/dev/null").unwrap().into(),
                GPU_OFFSET,
            )),
            false => Err(Error::Invalid("no export".into())),
        }
    }
}
