use std::{
    cell::Cell,
    ffi::{CStr, c_int, c_uint},
    fmt,
    sync::OnceLock,
};

use transport_core::{Result, copy::DeviceQueue};

use crate::{
    driver::{CAPTURE_MODE_RELAXED, Driver, Handle, Status},
    stream::Streams,
};

thread_local! {
    /// The GPU whose context this thread has for good.
    static KEPT_FOR: Cell<Option<u32>> = const { Cell::new(None) };
}

/// One GPU. Its context, streams and events last as long as the process.
pub(crate) struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) index: u32,
    pub(crate) pci_address: String,
    pub(crate) streams: Streams,
    /// The event that is recorded on the default stream.
    pub(crate) mark: OnceLock<Handle>,
    device: c_int,
    context: OnceLock<Handle>,
    queue: OnceLock<DeviceQueue>,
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
            streams: Streams::default(),
            mark: OnceLock::new(),
            device,
            context: OnceLock::new(),
            queue: OnceLock::new(),
        })
    }

    pub(crate) fn queue(&'static self) -> &'static DeviceQueue {
        self.queue.get_or_init(|| DeviceQueue::new(self))
    }

    /// Makes `call` with the GPU's primary context current, and restores the thread's own.
    ///
    /// `action` completes the sentence "cannot … on GPU 0".
    pub(crate) fn call(
        &self,
        action: impl fmt::Display,
        call: impl FnOnce(&Driver) -> Status,
    ) -> Result<()> {
        if KEPT_FOR.get() == Some(self.index) {
            return self.check(call(self.driver), action);
        }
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

    /// Does for good what [`call`](Self::call) does each time, on a thread of the library's own.
    pub(crate) fn keep_thread(&self) {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and `mode` is valid for the call.
        let is_kept = self.context().is_ok_and(|context| unsafe {
            (self.driver.push_context)(context).is_success()
                && (self.driver.exchange_capture_mode)(&mut mode).is_success()
        });
        KEPT_FOR.set(is_kept.then_some(self.index));
    }

    /// Whether the GPU has a `CUdevice_attribute`.
    pub(crate) fn has(&self, attribute: c_uint) -> Result<bool> {
        let mut value = 0;
        // SAFETY: `value` is valid for the call.
        let status = unsafe { (self.driver.attribute)(&mut value, attribute, self.device) };
        self.check(status, "read an attribute").map(|()| value != 0)
    }

    pub(crate) fn create_event(&self, flags: c_uint) -> Result<Handle> {
        let mut event = Handle::default();
        // SAFETY: `event` is valid for the call.
        self.call("create an event", |driver| unsafe {
            (driver.create_event)(&mut event, flags)
        })?;
        Ok(event)
    }

    fn check(&self, status: Status, action: impl fmt::Display) -> Result<()> {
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
