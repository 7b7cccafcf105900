use std::{
    ffi::{CStr, c_int},
    fmt,
    sync::OnceLock,
};

use parking_lot::Mutex;
use transport_core::Result;

use crate::{
    driver::{CAPTURE_MODE_RELAXED, Driver, Handle, STREAM_NON_BLOCKING, Status},
    stage::Pool,
};

/// One GPU. Its context, streams and pinned buffers last as long as the process.
pub(crate) struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) index: u32,
    pub(crate) pci_address: String,
    pub(crate) pool: Pool,
    device: c_int,
    context: OnceLock<Handle>,
    /// As many as threads have copied at once.
    idle_streams: Mutex<Vec<Handle>>,
}

impl Gpu {
    pub(crate) fn new(driver: &'static Driver, index: u32) -> Result<Self> {
        let (mut device, mut name) = (0, [0_u8; 32]);
        // SAFETY: `device` is valid for the call.
        let status = unsafe { (driver.device)(&mut device, index as c_int) };
        driver.check(status, format_args!("open GPU {index}"))?;
        // SAFETY: `name` is longer than the driver is told.
        let status = unsafe { (driver.pci_bus_id)(name.as_mut_ptr().cast(), 31, device) };
        driver.check(status, format_args!("find GPU {index} on the bus"))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(Self {
            driver,
            index,
            pci_address: name.to_string_lossy().to_lowercase(),
            pool: Pool::default(),
            device,
            context: OnceLock::new(),
            idle_streams: Mutex::default(),
        })
    }

    /// Makes `call` with the GPU's primary context current, and restores the thread's own.
    ///
    /// `action` completes the sentence "cannot … on GPU 0".
    pub(crate) fn call(
        &self,
        action: impl fmt::Display,
        call: impl FnOnce(&Driver) -> Status,
    ) -> Result<()> {
        let context = self.context()?;
        // SAFETY: the context is retained.
        let mut status = unsafe { (self.driver.push_context)(context) };
        if status == Status::SUCCESS {
            status = self.outside_capture(call);
            // SAFETY: this pops what was pushed above, into a valid place.
            let _ = unsafe { (self.driver.pop_context)(&mut Handle::default()) };
        }
        self.check(status, action)
    }

    /// Has `enqueue` put work on a stream, and returns once the GPU has done it.
    pub(crate) fn run(
        &self,
        action: &str,
        enqueue: impl FnOnce(&Driver, Handle) -> Status,
    ) -> Result<()> {
        let idle = self.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| self.create_stream(), Ok)?;
        let enqueued = self.call(action, |driver| enqueue(driver, stream));
        // Even a copy from pageable memory returns before it has landed.
        let ended = self.synchronize(stream, action);
        self.idle_streams.lock().push(stream);
        enqueued.and(ended)
    }

    /// A stream that does not wait for the application's default stream, nor holds it up.
    pub(crate) fn create_stream(&self) -> Result<Handle> {
        let mut stream = Handle::default();
        // SAFETY: `stream` is valid for the call.
        self.call("create a stream", |driver| unsafe {
            (driver.create_stream)(&mut stream, STREAM_NON_BLOCKING)
        })?;
        Ok(stream)
    }

    pub(crate) fn synchronize(&self, stream: Handle, action: &str) -> Result<()> {
        // SAFETY: streams are never destroyed.
        self.call(action, |driver| unsafe { (driver.synchronize)(stream) })
    }

    pub(crate) fn check(&self, status: Status, action: impl fmt::Display) -> Result<()> {
        let action = format_args!("{action} on GPU {}", self.index);
        self.driver.check(status, action)
    }

    /// While any thread captures a CUDA graph, a thread in the default mode may not allocate, free
    /// or wait for a stream: the call fails with the copies still running, and spoils the graph.
    fn outside_capture(&self, call: impl FnOnce(&Driver) -> Status) -> Status {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is valid for the call, and holds one of the driver's modes.
        let mut exchange = || unsafe { (self.driver.exchange_capture_mode)(&mut mode) };
        let mut status = exchange();
        if status == Status::SUCCESS {
            status = call(self.driver);
            let _ = exchange();
        }
        status
    }

    fn context(&self) -> Result<Handle> {
        if let Some(context) = self.context.get() {
            return Ok(*context);
        }
        let mut context = Handle::default();
        // SAFETY: `context` is valid for the call. Threads that race here get the same handle.
        let status = unsafe { (self.driver.retain_primary_context)(&mut context, self.device) };
        self.check(status, "create a context")?;
        Ok(*self.context.get_or_init(|| context))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({} at {})", self.index, self.pci_address)
    }
}
