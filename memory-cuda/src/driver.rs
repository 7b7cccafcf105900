//! The calls of `libcuda.so.1` that this crate makes.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io, mem, ptr,
    sync::OnceLock,
};

use transport_core::{Error, Result};

pub(crate) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(crate) const POINTER_MEMORY_TYPE: c_uint = 2;
pub(crate) const POINTER_SYNC_MEMOPS: c_uint = 6;
pub(crate) const POINTER_DEVICE_ORDINAL: c_uint = 9;
pub(crate) const HANDLE_DMA_BUF: c_uint = 1;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CAPTURE_MODE_RELAXED: c_uint = 2;

const LIBRARY: &CStr = c"libcuda.so.1";

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const INVALID_VALUE: Self = Self(1);
    pub(crate) const NOT_INITIALIZED: Self = Self(3);
    pub(crate) const STUB_LIBRARY: Self = Self(34);
    pub(crate) const NO_DEVICE: Self = Self(100);
    pub(crate) const INVALID_CONTEXT: Self = Self(201);
}

/// A `CUcontext` or a `CUstream`. Any thread may use either.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

type Callback = unsafe extern "C" fn(Handle, Status, *mut c_void);
type ExportRange = unsafe extern "C" fn(*mut c_int, u64, usize, c_uint, u64) -> Status;

macro_rules! driver {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        /// The library, which is never unloaded.
        #[derive(Debug)]
        pub(crate) struct Driver {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> Status,)*
            /// Drivers before CUDA 11.7 lack it.
            pub(crate) export_range: Option<ExportRange>,
        }

        impl Driver {
            /// # Safety
            ///
            /// `library` must be an open handle to the CUDA driver.
            unsafe fn bind(library: *mut c_void) -> Result<Self> {
                // SAFETY: each symbol is given the type that `cuda.h` declares for it.
                unsafe {
                    Ok(Self {
                        $($field: find(library, $symbol)?,)*
                        export_range: find(library, c"cuMemGetHandleForAddressRange").ok(),
                    })
                }
            }
        }
    };
}

driver! {
    init = c"cuInit"(c_uint);
    error_name = c"cuGetErrorName"(Status, *mut *const c_char);
    device_count = c"cuDeviceGetCount"(*mut c_int);
    device = c"cuDeviceGet"(*mut c_int, c_int);
    pci_bus_id = c"cuDeviceGetPCIBusId"(*mut c_char, c_int, c_int);
    retain_primary_context = c"cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    push_context = c"cuCtxPushCurrent_v2"(Handle);
    pop_context = c"cuCtxPopCurrent_v2"(*mut Handle);
    exchange_capture_mode = c"cuThreadExchangeStreamCaptureMode"(*mut c_uint);
    allocate = c"cuMemAlloc_v2"(*mut u64, usize);
    free = c"cuMemFree_v2"(u64);
    allocate_pinned = c"cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    fill = c"cuMemsetD8Async"(u64, u8, usize, Handle);
    copy_in = c"cuMemcpyHtoDAsync_v2"(u64, *const u8, usize, Handle);
    copy_out = c"cuMemcpyDtoHAsync_v2"(*mut u8, u64, usize, Handle);
    create_stream = c"cuStreamCreate"(*mut Handle, c_uint);
    synchronize = c"cuStreamSynchronize"(Handle);
    add_callback = c"cuStreamAddCallback"(Handle, Callback, *mut c_void, c_uint);
    pointer_attributes = c"cuPointerGetAttributes"(c_uint, *mut c_uint, *mut *mut c_void, u64);
    set_pointer_attribute = c"cuPointerSetAttribute"(*const c_void, c_uint, u64);
}

impl Driver {
    pub(crate) fn load() -> Result<&'static Self> {
        Self::open(0)?.ok_or_else(|| {
            // SAFETY: `dlopen` has just failed on this thread, so there is a message.
            let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            let advice = "GPU memory needs the NVIDIA driver, on the library path";
            let cause = io::Error::new(io::ErrorKind::NotFound, format!("{reason}; {advice}"));
            Error::io("load the CUDA driver", cause)
        })
    }

    /// The driver, if something in this process has loaded it.
    pub(crate) fn if_loaded() -> Result<Option<&'static Self>> {
        Self::open(libc::RTLD_NOLOAD)
    }

    fn open(flags: c_int) -> Result<Option<&'static Self>> {
        if let Some(driver) = DRIVER.get() {
            return Ok(Some(driver));
        }
        // SAFETY: the library of this name is the CUDA driver, which any thread may load.
        let library = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | flags) };
        if library.is_null() {
            return Ok(None);
        }
        // SAFETY: the handle is open, and is never closed.
        let driver = unsafe { Self::bind(library) }?;
        Ok(Some(DRIVER.get_or_init(|| driver)))
    }

    /// `action` completes the sentence "cannot …".
    pub(crate) fn check(&self, status: Status, action: impl ToString) -> Result<()> {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: on success the driver stores a pointer to a static string.
        let name = unsafe {
            match (self.error_name)(status, &mut name) {
                Status::SUCCESS => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => format!("CUDA error {}", status.0),
            }
        };
        Err(Error::io(action.to_string(), io::Error::other(name)))
    }
}

/// # Safety
///
/// `library` must be open, and `F` the type of a pointer to its function `symbol`.
unsafe fn find<F>(library: *mut c_void, symbol: &CStr) -> Result<F> {
    // SAFETY: the caller vouches for the handle.
    let address = unsafe { libc::dlsym(library, symbol.as_ptr()) };
    if address.is_null() {
        let cause = io::Error::other(format!("it lacks {symbol:?}; install a newer one"));
        return Err(Error::io("use the CUDA driver", cause));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}
