//! GPUs for tests: a stand-in for the CUDA driver, or the real one if `KVFERRY_TEST_GPU=real`.
//!
//! The stand-in's memory faults if the host touches it, and its copies end a little later.

use std::{
    env,
    ffi::{CStr, CString, c_int, c_void},
    mem,
    path::Path,
    process::Command,
};

/// The variable that holds the number of stand-in GPUs. Default: 8.
pub const COUNT: &str = "KVFERRY_STAND_IN_GPUS";

/// With this variable set to 1 the host can touch stand-in memory, so Soft-RoCE can pin it.
pub const HOST_ACCESS: &str = "KVFERRY_STAND_IN_HOST_ACCESS";

/// Whether the tests are to use the machine's own driver.
pub fn is_real() -> bool {
    env::var_os("KVFERRY_TEST_GPU").is_some_and(|choice| choice == "real")
}

/// The folder with the stand-in `libcuda.so.1`, for `LD_LIBRARY_PATH`. It is built with this crate.
pub fn stand_in_folder() -> &'static Path {
    Path::new(env!("OUT_DIR"))
}

/// Has the process of `command` find the stand-in, unless the tests use the real driver.
pub fn provide(command: &mut Command) -> &mut Command {
    if is_real() {
        return command;
    }
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let rest = inherited.iter().flat_map(env::split_paths);
    let folders = [stand_in_folder().to_owned()].into_iter().chain(rest);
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

/// What a stand-in GPU does with its copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// It makes them.
    Run,
    /// It keeps them waiting.
    Wait,
    /// It fails them, after the calls that started them have succeeded.
    Fail,
}

/// Sets what the stand-in `gpu` does from now on, and returns how much work it has waiting.
pub fn set_copies(gpu: u32, copies: Copies) -> usize {
    type Control = extern "C" fn(c_int, bool, bool) -> usize;
    // SAFETY: the stand-in defines the function with this type.
    let control: Control = unsafe { mem::transmute(symbol(c"standInControl")) };
    control(gpu as c_int, copies == Copies::Wait, copies == Copies::Fail)
}

fn driver() -> *mut c_void {
    let path = match is_real() {
        true => "libcuda.so.1",
        false => concat!(env!("OUT_DIR"), "/libcuda.so.1"),
    };
    // SAFETY: either library may be loaded at any time, and the name is a C string.
    let handle = unsafe { libc::dlopen(CString::new(path).unwrap().as_ptr(), libc::RTLD_LAZY) };
    assert!(!handle.is_null(), "cannot load {path}");
    handle
}
