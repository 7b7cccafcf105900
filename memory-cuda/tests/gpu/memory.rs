//! Allocating, recognising and wrapping.

use std::{fs::File, mem::transmute};

use memory_cuda::gpu_of;

use crate::*;

#[test]
fn memory_starts_zeroed_on_its_gpu_and_keeps_what_is_copied_in() {
    let cuda = cuda();
    for gpu in 0..cuda.device_count().min(SHARED_GPUS) {
        let mut buffer = Place::Gpu(gpu).allocate(100_000, Access::Local);
        assert_eq!(buffer.region().location(), MemoryLocation::Cuda(gpu));
        assert_eq!(gpu_of(buffer.addr() + 99_999).unwrap(), Some(gpu));
        assert!(buffer.bytes().is_none());

        let mut expected = vec![0; 100_000];
        expected[77..81].copy_from_slice(b"abcd");
        buffer.copy_in(77, b"abcd").unwrap();
        assert!(buffer.to_vec().unwrap() == expected);

        let pci_address = cuda.pci_address(gpu).unwrap();
        assert_eq!(pci_address, pci_address.to_lowercase());
        let device = buffer.region().device().unwrap();
        assert_eq!(device.pci_address(), Some(pci_address));
        assert!(buffer.copy_in(99_999, b"ab").is_err());
    }
}

#[test]
fn bad_allocations_say_what_is_wrong() {
    let error = |gpu, len| cuda().allocate(gpu, len).unwrap_err().to_string();
    assert!(error(99, 1).contains("there is no GPU 99"));
    assert!(error(0, 0).contains("0 bytes"));
    assert!(error(0, usize::MAX).contains("cannot hold"));
    assert!(error(0, 1 << 50).contains("on GPU 0: CUDA_ERROR_OUT_OF_MEMORY"));
}

#[test]
fn only_device_pointers_are_wrapped_and_their_owner_keeps_them() {
    let owner = Place::Gpu(1).allocate(1 << 16, Access::Local);
    let host = Place::Host.allocate(16, Access::Local);
    let pinned = owner.region().queue().unwrap().device().allocate_pinned(16);
    for addr in [0, host.addr(), pinned.unwrap().addr().get() as u64] {
        assert_eq!(gpu_of(addr).unwrap(), None);
    }

    // SAFETY: the one range that is accepted lies in `owner`, which outlives it.
    let wrap = |addr, len| unsafe { cuda().wrap(addr, len) };
    assert!(wrap(host.addr(), 16).is_err() && wrap(owner.addr(), 1 << 50).is_err());
    let mut tensor = Buffer::new(wrap(owner.addr() + 5000, 4).unwrap(), Access::Local);
    assert_eq!(tensor.region().location(), owner.region().location());
    tensor.copy_in(0, b"abcd").unwrap();
    drop(tensor);
    assert_eq!(&owner.to_vec().unwrap()[5000..5004], b"abcd");
}

#[test]
fn a_dma_buf_holds_the_gpus_pages_around_the_memory_as_far_as_they_are_allocated() {
    const MIB: u64 = 1 << 20;
    let owner = Place::Gpu(0).allocate(11 << 20, Access::Local);
    let (first, last) = (owner.addr(), owner.addr() + 12 * MIB);
    let page = first.next_multiple_of(2 * MIB) + 2 * MIB;
    let after_first = (first + 3 * MIB).next_multiple_of(2 * MIB);
    let before_last = (last - 3 * MIB) / (2 * MIB) * (2 * MIB);
    for (addr, len, expected) in [
        (page + 65_636, 65_536, page + 65_536..page + 3 * 65_536),
        (page + MIB, 2 * MIB + 1, page..page + 4 * MIB),
        (first + 100, 3 * MIB - 100, first..after_first),
        (last - 3 * MIB, 3 * MIB - 100, before_last..last),
    ] {
        // SAFETY: the range lies in the allocation of `owner`, which outlives it.
        let tensor = unsafe { cuda().wrap(addr, len as usize) };
        let tensor = Buffer::new(tensor.unwrap(), Access::Local);
        let exported = tensor.region().device().unwrap().dma_buf().unwrap();
        let start = addr - exported.offset;
        let end = start + File::from(exported.fd).metadata().unwrap().len();
        assert_eq!(start..end, expected);
        assert_eq!((tensor.addr(), tensor.len() as u64), (addr, len));
    }
}

#[test]
fn the_callers_capture_mode_is_kept() {
    const THREAD_LOCAL: u32 = 1;
    type Exchange = extern "C" fn(&mut u32) -> u32;
    cuda();
    // SAFETY: this is the type that `cuda.h` declares.
    let exchange: Exchange =
        unsafe { transmute(gpu::symbol(c"cuThreadExchangeStreamCaptureMode")) };
    let mut mode = THREAD_LOCAL;
    assert_eq!(exchange(&mut mode), 0);
    Place::Gpu(1).allocate(1, Access::Local).to_vec().unwrap();
    assert_eq!((exchange(&mut mode), mode), (0, THREAD_LOCAL));
}

#[test]
fn the_callers_context_stays_current() {
    type Symbol = *mut std::ffi::c_void;
    type Fill = extern "C" fn(&mut usize) -> u32;
    type Retain = extern "C" fn(&mut usize, i32) -> u32;
    type Push = extern "C" fn(usize) -> u32;
    cuda();
    let names = [
        c"cuCtxGetCurrent",
        c"cuDevicePrimaryCtxRetain",
        c"cuCtxPushCurrent_v2",
    ];
    let [get, retain, push] = names.map(gpu::symbol);
    // SAFETY: these are the types that `cuda.h` declares.
    let (get, retain, push) = unsafe {
        (
            transmute::<Symbol, Fill>(get),
            transmute::<Symbol, Retain>(retain),
            transmute::<Symbol, Push>(push),
        )
    };
    let current_after_work = || {
        Place::Gpu(1).allocate(1, Access::Local).to_vec().unwrap();
        let mut context = 1;
        assert_eq!(get(&mut context), 0);
        context
    };

    assert_eq!(current_after_work(), 0);
    let mut own = 0;
    assert_eq!((retain(&mut own, 0), push(own)), (0, 0));
    assert_eq!(current_after_work(), own);
}
