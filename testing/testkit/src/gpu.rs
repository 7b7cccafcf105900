//! GPUs for tests: a stand-in for the CUDA driver, or the real one if `KVFERRY_TEST_GPU=real`.
//!
//! The stand-in's memory faults if the host touches it. Its copies end a little later, and keep
//! only the order that CUDA promises.

use std::{
    env,
    ffi::{CStr, CString, OsStr, c_int, c_void},
    fs, mem,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::Command,
    sync::mpsc::{self, Receiver, Sender},
};

/// The variable that holds the number of stand-in GPUs. Default: 8.
pub const COUNT: &str = "KVFERRY_STAND_IN_GPUS";

/// With this variable set to 1 the host can touch stand-in memory, so Soft-RoCE can pin it.
pub const HOST_ACCESS: &str = "KVFERRY_STAND_IN_HOST_ACCESS";

/// The variable that chooses the stand-in's version of CUDA: `13`, the default; `12.8`, with only
/// the old batch call; or `12.4`, with none.
pub const VERSION: &str = "KVFERRY_STAND_IN_VERSION";

/// The variable that lists, with commas, what does not work on the stand-in.
///
/// | Word | Effect |
/// |---|---|
/// | `pin` | `cuMemHostRegister` fails |
/// | `read-only-pin` | It fails for `READ_ONLY`, and the device's attribute says so |
/// | `pinned-alloc` | `cuMemHostAlloc` fails |
/// | `batch` | The batch call is there, but not supported |
/// | `ptx` | `cuModuleLoadData` fails |
/// | `wrong-kernel` | The kernel gets the first byte of each piece wrong |
/// | `ipc-export` | `cuIpcGetMemHandle` fails |
/// | `ipc-open` | `cuIpcOpenMemHandle` fails |
pub const REFUSE: &str = "KVFERRY_STAND_IN_REFUSE";

const LIBRARY: &str = "libcuda.so.1";
const LEGACY_STREAM: usize = 1;
const CAPTURE_MODE_RELAXED: u32 = 2;

/// Makes a call of the driver that must succeed. The arguments must have the types of `cuda.h`.
macro_rules! succeed {
    ($name:literal($($argument:expr => $type:ty),*)) => {{
        let function: unsafe extern "C" fn($($type),*) -> u32 = mem::transmute(symbol($name));
        assert_eq!(function($($argument),*), 0, "{:?}", $name);
    }};
}

/// Whether the tests are to use the machine's own driver.
pub fn is_real() -> bool {
    env::var_os("KVFERRY_TEST_GPU").is_some_and(|choice| choice == "real")
}

/// The folder with the stand-in `libcuda.so.1` of this process's [`VERSION`], for
/// `LD_LIBRARY_PATH`. It is built with this crate.
pub fn stand_in_folder() -> &'static Path {
    folder_of(env::var_os(VERSION).as_deref())
}

/// Has the process of `command` find the stand-in, unless the tests use the real driver.
///
/// To give that process a [`VERSION`] of its own, set the variable on `command` first.
pub fn provide(command: &mut Command) -> &mut Command {
    if is_real() {
        return command;
    }
    let version = command.get_envs().find(|(name, _)| *name == VERSION);
    let folder = version.map_or_else(stand_in_folder, |(_, version)| folder_of(version));
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let rest = inherited.iter().flat_map(env::split_paths);
    let folders = [folder.to_owned()].into_iter().chain(rest);
    command.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap())
}

/// Like [`provide`], for this process: a library that is loaded already is found by its name.
pub fn install() {
    driver();
}

/// The address of a function of the driver, for a test that plays the application.
pub fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the handle is open.
    let address = unsafe { libc::dlsym(driver(), name.as_ptr()) };
    assert!(!address.is_null(), "the driver lacks {name:?}");
    address
}

/// What a stand-in GPU does with its copies, fills and kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// It makes them.
    Run,
    /// It keeps them waiting, and with them whatever is behind them on their streams.
    Wait,
    /// It fails them, after the calls that started them have succeeded.
    Fail,
}

/// Sets what the stand-in `gpu` does from now on, and returns how many copies, batches and
/// launches it has waiting.
pub fn set_copies(gpu: u32, copies: Copies) -> usize {
    type Control = extern "C" fn(c_int, bool, bool) -> usize;
    // SAFETY: the stand-in defines the function with this type.
    let control: Control = unsafe { mem::transmute(symbol(c"standInControl")) };
    control(gpu as c_int, copies == Copies::Wait, copies == Copies::Fail)
}

/// Begins or ends the capture of a blocking stream on the stand-in `gpu`. Returns whether a use
/// of the legacy stream has spoiled the capture since the last call.
pub fn set_capturing(gpu: u32, is_capturing: bool) -> bool {
    type Control = extern "C" fn(c_int, bool) -> bool;
    // SAFETY: the stand-in defines the function with this type.
    let control: Control = unsafe { mem::transmute(symbol(c"standInCapture")) };
    control(gpu as c_int, is_capturing)
}

/// What this process has asked of the stand-in, on all of its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Calls of every kind, whether or not they succeeded.
    pub calls: usize,
    /// Kernels that were queued.
    pub launches: usize,
    /// Batches that were queued.
    pub batches: usize,
    /// Copies that were queued by a call of their own.
    pub single_copies: usize,
    /// Single copies, and pieces of batches, whose end on the host was not pinned.
    pub pageable_copies: usize,
    /// The host memory that is registered now.
    pub registered_bytes: usize,
    /// The most bytes that one call has registered.
    pub longest_registration: usize,
    /// The mappings of other processes' memory that are open now.
    pub imports_open: usize,
}

/// The stand-in's counters. Tests that read them need a process of their own.
pub fn counts() -> Counts {
    // SAFETY: the stand-in defines the function for an array with the layout of `Counts`.
    let read: extern "C" fn(&mut Counts) = unsafe { mem::transmute(symbol(c"standInCounts")) };
    let mut counts = Counts::default();
    read(&mut counts);
    counts
}

/// Whether the process `importer` maps stand-in GPU memory of the process `owner`, dead or alive.
pub fn maps_memory_of(importer: u32, owner: u32) -> bool {
    let maps = fs::read_to_string(format!("/proc/{importer}/maps")).expect("the importer lives");
    maps.contains(&format!("/memfd:stand-in-gpu-{owner} "))
}

/// A legacy default stream that is held up. Dropping this lets it go on, and waits until it drains.
#[derive(Debug)]
#[must_use]
pub struct DefaultStream {
    gpu: u32,
    release: Sender<()>,
}

/// Plays an application whose `torch.zeros` has not run yet: queues a fill on the legacy default
/// stream of `gpu`, behind a function that blocks. It works on a real GPU too.
pub fn late_fill(gpu: u32, addr: u64, value: u8, len: usize) -> DefaultStream {
    type HostFunction = extern "C" fn(Box<Receiver<()>>);
    extern "C" fn block(released: Box<Receiver<()>>) {
        let _ = released.recv();
    }

    let (release, released) = mpsc::channel();
    // SAFETY: the driver passes the box to `block` once, and checks the range of the fill.
    in_context(gpu, || unsafe {
        succeed!(c"cuLaunchHostFunc"(
            LEGACY_STREAM => usize, block => HostFunction, Box::new(released) => Box<Receiver<()>>
        ));
        succeed!(c"cuMemsetD8Async"(addr => u64, value => u8, len => usize, LEGACY_STREAM => usize));
    });
    DefaultStream { gpu, release }
}

impl Drop for DefaultStream {
    fn drop(&mut self) {
        let _ = self.release.send(());
        // SAFETY: every context has the legacy stream.
        in_context(self.gpu, || unsafe {
            succeed!(c"cuStreamSynchronize"(LEGACY_STREAM => usize));
        });
    }
}

/// Runs `body` in the primary context of `gpu` and the relaxed capture mode, for a test that plays
/// the application.
pub fn in_context<T>(gpu: u32, body: impl FnOnce() -> T) -> T {
    let (mut device, mut context, mut mode) = (0, 0, CAPTURE_MODE_RELAXED);
    // SAFETY: the types are those of `cuda.h`, and the context is retained before it is pushed.
    unsafe {
        succeed!(c"cuInit"(0 => u32));
        succeed!(c"cuDeviceGet"(&mut device => &mut c_int, gpu as c_int => c_int));
        succeed!(c"cuDevicePrimaryCtxRetain"(&mut context => &mut usize, device => c_int));
        succeed!(c"cuCtxPushCurrent_v2"(context => usize));
        succeed!(c"cuThreadExchangeStreamCaptureMode"(&mut mode => &mut u32));
    }
    let result = body();
    // SAFETY: these undo the last two calls above.
    unsafe {
        succeed!(c"cuThreadExchangeStreamCaptureMode"(&mut mode => &mut u32));
        succeed!(c"cuCtxPopCurrent_v2"(&mut context => &mut usize));
    }
    result
}

fn folder_of(version: Option<&OsStr>) -> &'static Path {
    Path::new(match version.map(OsStr::as_bytes) {
        None | Some(b"13") => env!("OUT_DIR"),
        Some(b"12.8") => concat!(env!("OUT_DIR"), "/12.8"),
        Some(b"12.4") => concat!(env!("OUT_DIR"), "/12.4"),
        Some(_) => panic!("{VERSION} must be 13, 12.8 or 12.4, not {version:?}"),
    })
}

fn driver() -> *mut c_void {
    let path = match is_real() {
        true => LIBRARY.into(),
        false => stand_in_folder().join(LIBRARY),
    };
    let name = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: either library may be loaded at any time, and the name is a C string.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) };
    assert!(!handle.is_null(), "cannot load {path:?}");
    handle
}
