//! The stand-in for the CUDA driver, called as an application calls the driver.

#![allow(unsafe_code)]

use std::{
    array,
    ffi::{CStr, CString},
    mem,
    os::unix::process::ExitStatusExt,
    ptr, slice,
};

use te_testkit::{
    Process, assert_pattern,
    gpu::{self, Copies},
    pattern, role,
};

const PTX: &str = include_str!("../../../../memory-cuda/src/copy_pieces.ptx");
const LEGACY: usize = 1;
const PORTABLE: usize = 1;
const READ_ONLY: usize = 8;
const PAGE: usize = 1 << 16;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const INVALID_CONTEXT: u32 = 201;
const ECC_UNCORRECTABLE: u32 = 214;
const INVALID_PTX: u32 = 218;
const INVALID_HANDLE: u32 = 400;
const NOT_READY: u32 = 600;
const ILLEGAL_ADDRESS: u32 = 700;
const ALREADY_REGISTERED: u32 = 712;
const MISALIGNED_ADDRESS: u32 = 716;
const CAPTURE_IMPLICIT: u32 = 906;

/// Calls the driver, and returns the status. Every argument takes a word, so one type fits all.
fn call(name: &CStr, arguments: &[usize]) -> u32 {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W) -> u32;
    let [a, b, c, d, e, f, g, h, i, j, k] = array::from_fn(|at| *arguments.get(at).unwrap_or(&0));
    // SAFETY: the tests pass valid memory, and a C function ignores arguments beyond its own.
    unsafe {
        let function: Function = mem::transmute(gpu::symbol(name));
        function(a, b, c, d, e, f, g, h, i, j, k)
    }
}

#[track_caller]
fn succeed(name: &CStr, arguments: &[usize]) {
    assert_eq!(call(name, arguments), 0, "{name:?}");
}

/// For the calls that return a handle or an address in their first argument.
#[track_caller]
fn create(name: &CStr, arguments: &[usize]) -> usize {
    let mut made = 0_usize;
    succeed(name, &[&[&raw mut made as usize], arguments].concat());
    made
}

fn address<T: ?Sized>(value: &T) -> usize {
    ptr::from_ref(value).cast::<u8>() as usize
}

/// Each test has a GPU to itself. A real one has neither the controls nor the same refusals.
fn on_stand_in(gpu: u32, test: impl FnOnce()) {
    if !gpu::is_real() {
        gpu::in_context(gpu, test);
    }
}

fn stream() -> usize {
    create(c"cuStreamCreateWithPriority", &[1, -100_isize as usize])
}

fn synchronize(stream: usize) -> u32 {
    call(c"cuStreamSynchronize", &[stream])
}

fn allocate(len: usize) -> usize {
    create(c"cuMemAlloc_v2", &[len])
}

fn pinned(content: &[u8]) -> usize {
    let addr = create(c"cuMemHostAlloc", &[content.len(), 3]);
    // SAFETY: the allocation is new, and as long as `content`.
    unsafe { slice::from_raw_parts_mut(addr as *mut u8, content.len()) }.copy_from_slice(content);
    addr
}

fn patterned(len: usize) -> usize {
    let mut content = vec![0; len];
    pattern(1, 0, &mut content);
    pinned(&content)
}

fn copy(to: usize, from: usize, len: usize) -> u32 {
    let stream = stream();
    call(c"cuMemcpyAsync", &[to, from, len, stream]).max(synchronize(stream))
}

fn read(addr: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    assert_eq!(copy(bytes.as_mut_ptr() as usize, addr, len), 0);
    bytes
}

fn map(len: usize, protection: i32) -> usize {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel chooses an unused address.
    unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) as usize }
}

fn batch(stream: usize, pieces: &[[usize; 3]]) -> u32 {
    let [from, to, lens] = [0, 1, 2].map(|at| pieces.iter().map(|it| it[at]).collect::<Vec<_>>());
    let [from, to, lens] = [&from, &to, &lens].map(|it| address(&it[..]));
    let (attributes, firsts) = (address(&[1_u32, 0, 0, 0, 0, 0]), address(&[0_usize]));
    let arguments = [to, from, lens, pieces.len(), attributes, firsts, 1, stream];
    call(c"cuMemcpyBatchAsync_v2", &arguments)
}

fn launch(ptx: &str, pieces: &[[usize; 3]]) -> u32 {
    let ptx = CString::new(ptx).unwrap();
    let module = create(c"cuModuleLoadData", &[address(&*ptx)]);
    let kernel = create(c"cuModuleGetFunction", &[module, address(c"copy_pieces")]);
    let words = pieces.iter().flatten().flat_map(|word| word.to_le_bytes());
    let (table, count) = (pinned(&words.collect::<Vec<_>>()), pieces.len() as u32);
    let (arguments, stream) = ([address(&table), address(&count)], stream());
    let arguments = [kernel, 3, 1, 1, 32, 1, 1, 0, stream, address(&arguments)];
    succeed(c"cuLaunchKernel", &arguments);
    synchronize(stream)
}

#[test]
fn only_the_work_of_one_stream_keeps_its_order() {
    on_stand_in(0, || {
        let (cells, values, streams) = (allocate(192), pinned(&[1, 2]), [stream(), stream()]);
        let both = |cell| [[values, cells + cell, 1], [values + 1, cells + cell, 1]];
        let mut pieces = Vec::new();
        gpu::set_copies(0, Copies::Wait);
        for round in 0..64 {
            for (cell, streams) in [(64 + round, streams), (round, [streams[0]; 2])] {
                for ([from, to, len], stream) in both(cell).into_iter().zip(streams) {
                    succeed(c"cuMemcpyAsync", &[to, from, len, stream]);
                }
            }
            pieces.extend(both(128 + round));
            assert_eq!(gpu::set_copies(0, Copies::Run), 4);
            assert_eq!(streams.map(synchronize), [0, 0]);
            gpu::set_copies(0, Copies::Wait);
        }
        assert_eq!(batch(LEGACY, &pieces), INVALID_VALUE);
        assert_eq!(batch(streams[0], &pieces), 0);
        assert_eq!(gpu::set_copies(0, Copies::Run), 1);
        assert_eq!(synchronize(streams[0]), 0);

        assert_eq!(read(cells, 64), [2; 64]);
        for winners in [read(cells + 64, 64), read(cells + 128, 64)] {
            assert!(winners.contains(&1) && winners.contains(&2), "{winners:?}");
        }
    });
}

#[test]
fn only_an_event_waits_for_the_legacy_stream() {
    on_stand_in(1, || {
        let (memory, event) = (allocate(100), create(c"cuEventCreate", &[3]));
        let default_stream = gpu::late_fill(1, memory as u64, 7, 100);
        succeed(c"cuEventRecord", &[event, LEGACY]);
        assert_eq!(copy(memory, patterned(100), 100), 0);
        assert_pattern(1, 0, &read(memory, 100));
        assert_eq!(call(c"cuEventQuery", &[event]), NOT_READY);
        drop(default_stream);
        succeed(c"cuEventQuery", &[event]);
        assert_eq!(read(memory, 100), [7; 100]);

        let mut status = 0_u32;
        let query = [LEGACY, &raw mut status as usize];
        gpu::set_capturing(1, true);
        assert_eq!(call(c"cuStreamIsCapturing", &query), CAPTURE_IMPLICIT);
        assert!(!gpu::set_capturing(1, true));
        assert_eq!(call(c"cuEventRecord", &[event, LEGACY]), CAPTURE_IMPLICIT);
        assert!(gpu::set_capturing(1, false));
    });
}

#[test]
fn an_event_reports_a_failed_copy_once() {
    on_stand_in(2, || {
        let (stream, event) = (stream(), create(c"cuEventCreate", &[3]));
        gpu::set_copies(2, Copies::Wait);
        succeed(c"cuMemcpyAsync", &[allocate(1), pinned(&[1]), 1, stream]);
        succeed(c"cuEventRecord", &[event, LEGACY]);
        succeed(c"cuEventSynchronize", &[event]);
        succeed(c"cuEventRecord", &[event, stream]);
        gpu::set_copies(2, Copies::Fail);
        assert_eq!(call(c"cuEventSynchronize", &[event]), ECC_UNCORRECTABLE);
        succeed(c"cuEventSynchronize", &[event]);
        assert_eq!(synchronize(stream), 0);
    });
}

#[test]
fn pinning_has_the_limits_of_the_driver() {
    on_stand_in(3, || {
        let register = |addr, len, flags| call(c"cuMemHostRegister_v2", &[addr, len, flags]);
        let (host, memory) = (map(3 * PAGE, libc::PROT_READ), allocate(PAGE));
        assert_eq!(register(host, PAGE, PORTABLE), INVALID_VALUE);
        assert_eq!(register(0x1000, PAGE, READ_ONLY), INVALID_VALUE);
        assert_eq!(register(host, 65 << 30, READ_ONLY), OUT_OF_MEMORY);
        assert_eq!(register(host, PAGE, READ_ONLY), 0);
        assert_eq!(register(host + 1, PAGE, READ_ONLY), ALREADY_REGISTERED);
        assert_eq!(register(host + PAGE, PAGE, READ_ONLY | PORTABLE), 0);

        assert_eq!(copy(memory, host, PAGE), 0);
        assert_eq!(copy(host, memory, PAGE), INVALID_VALUE);
        assert_eq!(copy(memory, host + 1, PAGE), INVALID_VALUE);
        assert_eq!(copy(memory, host + PAGE + 1, PAGE), INVALID_VALUE);
        assert_eq!(launch(PTX, &[[host + 16, memory, PAGE]]), 0);
        assert_eq!(launch(PTX, &[[memory, host, 1]]), ILLEGAL_ADDRESS);
        gpu::in_context(4, || {
            assert_eq!(launch(PTX, &[[host, allocate(1), 1]]), ILLEGAL_ADDRESS);
            assert_eq!(launch(PTX, &[[host + PAGE, allocate(1), 1]]), 0);
            assert_eq!(launch(PTX, &[[host + PAGE, memory, 1]]), ILLEGAL_ADDRESS);
        });
    });
}

#[test]
fn the_kernel_copies_pieces_of_any_alignment() {
    on_stand_in(5, || {
        // The first launch is interpreted, and the second is not.
        for len in [1000, 100_000] {
            let (host, memory) = (patterned(2 * len), allocate(10 * len));
            succeed(c"cuMemsetD8Async", &[memory, 0, 10 * len, LEGACY]);
            assert_eq!(synchronize(LEGACY), 0);
            let places = [(0, 0), (16, 2 * len), (3, 4 * len), (0, 6 * len + 5)];
            let pieces = places.map(|(from, to)| [host + from, memory + to, len + 1]);
            assert_eq!(launch(PTX, &pieces), 0);
            for (from, to) in places {
                assert_pattern(1, from as u64, &read(memory + to, len + 1));
                assert_eq!(read(memory + to + len + 1, 16), [0; 16]);
            }
            assert_eq!(
                launch(PTX, &[[host + len + 1, memory, len]]),
                ILLEGAL_ADDRESS
            );
        }
    });
}

#[test]
fn a_short_launch_runs_the_text_that_was_loaded() {
    on_stand_in(6, || {
        let careless = PTX.replace("setp.ne.u64 %odd, %addr", "setp.ne.u64 %odd, 0");
        let piece = [patterned(100) + 8, allocate(100), 32];
        assert_eq!(launch(&careless, &[piece]), MISALIGNED_ADDRESS);

        let unknown = CString::new(PTX.replace("ret;", "trap;")).unwrap();
        let mut module = 0_usize;
        let arguments = [&raw mut module as usize, address(&*unknown)];
        assert_eq!(call(c"cuModuleLoadData", &arguments), INVALID_PTX);
    });
}

fn open(handle: [usize; 8]) -> Result<usize, u32> {
    #[repr(C)]
    struct Handle([usize; 8]);
    type Open = extern "C" fn(&mut usize, Handle, u32) -> u32;
    // SAFETY: this is the type in `cuda.h`.
    let open: Open = unsafe { mem::transmute(gpu::symbol(c"cuIpcOpenMemHandle_v2")) };
    let mut addr = 0;
    match open(&mut addr, Handle(handle), 1) {
        0 => Ok(addr),
        status => Err(status),
    }
}

role!(exporter);
fn exporter(_: &[String]) {
    gpu::in_context(0, || {
        let (memory, mut handle) = (allocate(PAGE), [0_usize; 8]);
        assert_eq!(copy(memory, patterned(PAGE), PAGE), 0);
        succeed(
            c"cuIpcGetMemHandle",
            &[&raw mut handle as usize, memory + 5],
        );
        assert_eq!(open(handle), Err(INVALID_CONTEXT));
        println!("{handle:?}");
        std::io::stdin().lines().next();
        println!("found {:?}", read(memory + PAGE - 2, 2));
        std::io::stdin().lines().count();
    });
}

#[test]
fn an_import_shares_memory_and_outlives_its_owner() {
    on_stand_in(7, || {
        let mut owner = Process::role(exporter, [""]);
        let (ours, theirs) = (std::process::id(), owner.id());
        let handle = serde_json::from_str(&owner.wait_for_line("[")).unwrap();
        let memory = open(handle).unwrap();
        assert_eq!(open(handle), Ok(memory));
        assert_eq!(copy(memory + PAGE - 2, pinned(&[4, 2]), 2), 0);
        owner.send_line("look");
        assert_eq!(owner.wait_for_line("found"), "found [4, 2]");

        owner.kill();
        assert_pattern(1, 0, &read(memory, PAGE - 2));
        for _opening in 0..2 {
            assert!(gpu::maps_memory_of(ours, theirs) && gpu::counts().imports_open == 1);
            succeed(c"cuIpcCloseMemHandle", &[memory]);
        }
        assert!(!gpu::maps_memory_of(ours, theirs) && gpu::counts().imports_open == 0);
        assert_eq!(open(handle), Err(INVALID_HANDLE));
    });
}

role!(hasty_unpinner);
fn hasty_unpinner(_: &[String]) {
    gpu::in_context(0, || {
        let host = map(PAGE, libc::PROT_READ | libc::PROT_WRITE);
        succeed(c"cuMemHostRegister_v2", &[host, PAGE, PORTABLE]);
        gpu::set_copies(0, Copies::Wait);
        succeed(c"cuMemcpyAsync", &[host, allocate(1), 1, stream()]);
        call(c"cuMemHostUnregister", &[host]);
    });
}

#[test]
fn unregistering_during_a_copy_aborts() {
    on_stand_in(0, || {
        let mut child = Process::role(hasty_unpinner, [""]);
        child.wait_for_line("was unregistered during a copy");
        assert_eq!(child.wait().signal(), Some(libc::SIGABRT));
    });
}

role!(prober);
fn prober(_: &[String]) {
    gpu::install();
    // SAFETY: the names are C strings, and the library is loaded already.
    let has = |name: &CStr| unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        !libc::dlsym(driver, name.as_ptr()).is_null()
    };
    let names = [c"cuMemcpyBatchAsync", c"cuMemcpyBatchAsync_v2"];
    println!(
        "{} batch calls",
        names.into_iter().filter(|name| has(name)).count()
    );
}

#[test]
fn older_versions_lack_the_batch_calls() {
    on_stand_in(0, || {
        for (calls, version) in ["12.4", "12.8", "13"].into_iter().enumerate() {
            let wrapper = format!("env {}={version}", gpu::VERSION);
            let line = Process::role_under(&wrapper, prober, [""]).wait_for_line("batch calls");
            assert_eq!(line, format!("{calls} batch calls"));
        }
    });
}
