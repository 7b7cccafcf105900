//! `ibverbs-sys`, with its functions replaced by those of a libibverbs that is loaded at run time.
//!
//! `ibverbs-sys` asks for the library to be linked, but the linker drops it while nothing refers
//! to it. So every function that this crate calls must be listed here, and of `ibverbs` it may use
//! only the types.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io, mem,
    ptr::NonNull,
    sync::OnceLock,
};

pub(super) use ibverbs_sys::*;

const NAME: &CStr = c"libibverbs.so.1";

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// Loads the library for good. It must have succeeded before any other call here.
pub(crate) fn load() -> io::Result<()> {
    if LIBRARY.get().is_some() {
        return Ok(());
    }
    // SAFETY: the library of this name is libibverbs, which any thread may load.
    let handle = unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_NOW) };
    if handle.is_null() {
        // SAFETY: `dlopen` has just failed on this thread, so there is a message.
        let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
        return Err(io::Error::new(io::ErrorKind::NotFound, reason));
    }
    // SAFETY: the handle is open, and is never closed.
    let library = unsafe { Library::bind(handle) }?;
    LIBRARY.get_or_init(|| library);
    Ok(())
}

fn library() -> &'static Library {
    LIBRARY.get().expect("libibverbs is loaded first")
}

/// Each function is bound at the version whose layouts the bindings have: most also exist at
/// `IBVERBS_1.0`, with others. One that is optional has `else`, and what to return in its absence.
macro_rules! functions {
    ($(
        $version:literal fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?
        $(, else $absent:expr)?;
    )*) => {
        struct Library {
            $($name: Option<unsafe extern "C" fn($($type),*) $(-> $result)?>,)*
        }

        // The signatures are those of the header. A constant that is not used links nothing.
        const _: Library = Library { $($name: Some(ibverbs_sys::$name),)* };

        impl Library {
            /// # Safety
            ///
            /// `handle` must be an open handle to libibverbs.
            unsafe fn bind(handle: *mut c_void) -> io::Result<Self> {
                Ok(Self {$($name: {
                    let name = concat!(stringify!($name), "\0");
                    let is_optional = !stringify!($($absent)?).is_empty();
                    // SAFETY: the caller vouches for the handle, and the type is checked above.
                    unsafe { find(handle, name, $version, is_optional) }?
                },)*})
            }
        }

        $(
            #[allow(unreachable_code)]
            pub(super) unsafe fn $name($($argument: $type),*) $(-> $result)? {
                let Some(function) = library().$name else {
                    $(return $absent;)?
                    unreachable!("loading fails without it")
                };
                // SAFETY: the caller keeps the contract of the function of this name.
                unsafe { function($($argument),*) }
            }
        )*
    };
}

functions! {
    c"IBVERBS_1.1" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    c"IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device);
    c"IBVERBS_1.1" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    c"IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, to: *mut ibv_device_attr) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_port(
        context: *mut ibv_context, port: u8, to: *mut _compat_ibv_port_attr
    ) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_pkey(
        context: *mut ibv_context, port: u8, index: c_int, to: *mut u16
    ) -> c_int;
    c"IBVERBS_1.11" fn _ibv_query_gid_table(
        context: *mut ibv_context, to: *mut ibv_gid_entry, len: usize, flags: u32, size: usize
    ) -> isize;

    c"IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, to: *mut ibv_async_event) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_async_event(event: *mut ibv_async_event);
    c"IBVERBS_1.1" fn ibv_event_type_str(event: ibv_event_type) -> *const c_char;

    c"IBVERBS_1.1" fn ibv_fork_init() -> c_int;
    c"IBVERBS_1.13" fn ibv_is_fork_initialized() -> ibv_fork_status, else IBV_FORK_DISABLED;

    c"IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    c"IBVERBS_1.1" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    c"IBVERBS_1.8" fn ibv_reg_mr_iova2(
        domain: *mut ibv_pd, start: *mut c_void, len: usize, iova: u64, access: c_uint
    ) -> *mut ibv_mr;
    c"IBVERBS_1.12" fn ibv_reg_dmabuf_mr(
        domain: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int
    ) -> *mut ibv_mr, else unsupported();
    c"IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;

    c"IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    c"IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_cq(
        context: *mut ibv_context, depth: c_int, tag: *mut c_void, channel: *mut ibv_comp_channel,
        vector: c_int
    ) -> *mut ibv_cq;
    c"IBVERBS_1.1" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    c"IBVERBS_1.1" fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, tag: *mut *mut c_void
    ) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint);
    c"IBVERBS_1.1" fn ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char;

    c"IBVERBS_1.1" fn ibv_create_qp(domain: *mut ibv_pd, how: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    c"IBVERBS_1.1" fn ibv_modify_qp(pair: *mut ibv_qp, to: *mut ibv_qp_attr, mask: c_int) -> c_int;
    c"IBVERBS_1.1" fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
}

/// Fails as a provider does that lacks the call.
fn unsupported<T>() -> *mut T {
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    std::ptr::null_mut()
}

/// # Safety
///
/// `handle` must be open, and `F` the type of a pointer to its function `name`.
unsafe fn find<F>(
    handle: *mut c_void,
    name: &str,
    version: &CStr,
    is_optional: bool,
) -> io::Result<Option<F>> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).map_err(io::Error::other)?;
    // SAFETY: the caller vouches for the handle.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() && !is_optional {
        let reason = format!("{NAME:?} lacks {name:?}, so it is older than rdma-core 32");
        return Err(io::Error::other(reason));
    }
    // SAFETY: the caller vouches for the type, and null is `None`.
    Ok(unsafe { mem::transmute_copy(&address) })
}

/// For calls that return an errno, which some providers negate.
pub(super) fn check(call: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(named(call, io::Error::from_raw_os_error(status.abs()))),
    }
}

/// For calls that return null and set errno.
pub(super) fn created<T>(call: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| named(call, io::Error::last_os_error()))
}

/// With every child gone, a release fails only on a device that is lost. `EIO` says that the kernel
/// releases everything itself, though it may not have yet.
pub(super) fn released(call: &str, status: c_int) {
    if let Err(error) = check(call, status)
        && status.abs() != libc::EIO
    {
        tracing::error!(%error, "could not release an RDMA resource");
    }
}

fn named(call: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call}: {error}"))
}
