//! The calls of `libcuda.so.1` that this crate makes.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io, mem, ptr,
    sync::OnceLock,
};

use transport_core::{Error, IpcHandle, Result, copy::Piece};

pub(crate) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(crate) const POINTER_MEMORY_TYPE: c_uint = 2;
pub(crate) const POINTER_SYNC_MEMOPS: c_uint = 6;
pub(crate) const POINTER_DEVICE_ORDINAL: c_uint = 9;
pub(crate) const HANDLE_DMA_BUF: c_uint = 1;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CAPTURE_MODE_RELAXED: c_uint = 2;
pub(crate) const EVENT_BLOCKING_SYNC: c_uint = 1;
pub(crate) const EVENT_DISABLE_TIMING: c_uint = 2;
/// `PORTABLE | DEVICEMAP`, for allocating and for registering.
pub(crate) const HOST_FOR_ALL_GPUS: c_uint = 3;
pub(crate) const HOST_READ_ONLY: c_uint = 8;
pub(crate) const IPC_LAZY_PEER_ACCESS: c_uint = 1;
pub(crate) const ATTRIBUTE_SAME_ADDRESS_WHEN_PINNED: c_uint = 91;
pub(crate) const ATTRIBUTE_READ_ONLY_PINS: c_uint = 113;
/// The driver clamps it to the GPU's range.
pub(crate) const HIGHEST_PRIORITY: c_int = -100;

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
    pub(crate) const NOT_READY: Self = Self(600);
    pub(crate) const NOT_SUPPORTED: Self = Self(801);
    pub(crate) const CAPTURE_IMPLICIT: Self = Self(906);

    pub(crate) fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// Takes `answer` for a success, and notes whether this was it.
    pub(crate) fn unless(self, answer: Self, was_given: &mut bool) -> Self {
        *was_given = self == answer;
        if *was_given { Self::SUCCESS } else { self }
    }
}

/// A context, stream, event, module or function. Any thread may use it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

impl Handle {
    /// `CU_STREAM_LEGACY`, which waits for every stream that is not marked as non-blocking.
    pub(crate) const DEFAULT_STREAM: Self = Self(1);
}

/// A `CUmemcpyAttributes`.
#[repr(C)]
struct CopyAttributes {
    source_access_order: c_uint,
    location_hints: [c_uint; 4],
    flags: c_uint,
}

macro_rules! driver {
    (
        $($field:ident = $symbol:literal ($($argument:ty),*);)*
        @optional
        $($newer:ident = $newer_symbol:literal ($($newer_argument:ty),*);)*
    ) => {
        /// The library, which is never unloaded.
        #[derive(Debug)]
        pub(crate) struct Driver {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub(crate) $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> Status>,)*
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
                        $($newer: find(library, $newer_symbol).ok(),)*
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
    pin = c"cuMemHostRegister_v2"(*mut c_void, usize, c_uint);
    unpin = c"cuMemHostUnregister"(*mut c_void);
    fill = c"cuMemsetD8Async"(u64, u8, usize, Handle);
    copy = c"cuMemcpyAsync"(u64, u64, usize, Handle);
    create_stream = c"cuStreamCreateWithPriority"(*mut Handle, c_uint, c_int);
    synchronize_stream = c"cuStreamSynchronize"(Handle);
    is_capturing = c"cuStreamIsCapturing"(Handle, *mut c_uint);
    create_event = c"cuEventCreate"(*mut Handle, c_uint);
    record_event = c"cuEventRecord"(Handle, Handle);
    query_event = c"cuEventQuery"(Handle);
    synchronize_event = c"cuEventSynchronize"(Handle);
    load_module = c"cuModuleLoadData"(*mut Handle, *const u8);
    find_function = c"cuModuleGetFunction"(*mut Handle, Handle, *const c_char);
    launch = c"cuLaunchKernel"(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
    export = c"cuIpcGetMemHandle"(*mut IpcHandle, u64);
    import = c"cuIpcOpenMemHandle_v2"(*mut u64, IpcHandle, c_uint);
    close_import = c"cuIpcCloseMemHandle"(u64);
    address_range = c"cuMemGetAddressRange_v2"(*mut u64, *mut usize, u64);
    attribute = c"cuDeviceGetAttribute"(*mut c_int, c_uint, c_int);
    pointer_attributes = c"cuPointerGetAttributes"(c_uint, *mut c_uint, *mut *mut c_void, u64);
    set_pointer_attribute = c"cuPointerSetAttribute"(*const c_void, c_uint, u64);
    @optional
    export_range = c"cuMemGetHandleForAddressRange"(*mut c_int, u64, usize, c_uint, u64);
    copy_batch_12 = c"cuMemcpyBatchAsync"(
        *const u64, *const u64, *const u64, usize, *const c_void, *const usize, usize,
        *mut usize, Handle
    );
    copy_batch_13 = c"cuMemcpyBatchAsync_v2"(
        *const u64, *const u64, *const u64, usize, *const c_void, *const usize, usize, Handle
    );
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

    /// Fails if the driver has no call for [`copy_batch`](Self::copy_batch).
    pub(crate) fn batching(&self) -> Result<()> {
        if self.copy_batch_13.is_some() || self.copy_batch_12.is_some() {
            return Ok(());
        }
        let cause = io::Error::other("the driver is older than CUDA 12.8");
        Err(Error::io("copy in batches", cause))
    }

    /// # Safety
    ///
    /// As for `cuMemcpyBatchAsync`, with a context current.
    pub(crate) unsafe fn copy_batch(&self, pieces: &[Piece], stream: Handle) -> Status {
        const IN_STREAM_ORDER: CopyAttributes = CopyAttributes {
            source_access_order: 1,
            location_hints: [0; 4],
            flags: 0,
        };
        let column = |field: fn(&Piece) -> u64| pieces.iter().map(field).collect::<Vec<_>>();
        let columns = [
            column(|it| it.to),
            column(|it| it.from),
            column(|it| it.len),
        ];
        let [to, from, len] = columns.each_ref().map(|column| column.as_ptr());
        let (count, how) = (pieces.len(), ptr::from_ref(&IN_STREAM_ORDER).cast());
        // SAFETY: the driver only reads the columns, and the caller vouches for what they name.
        unsafe {
            match (self.copy_batch_13, self.copy_batch_12) {
                (Some(copy), _) => copy(to, from, len, count, how, &0, 1, stream),
                (None, Some(copy)) => copy(to, from, len, count, how, &0, 1, &mut 0, stream),
                (None, None) => Status::NOT_SUPPORTED,
            }
        }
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
