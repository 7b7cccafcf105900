//! Devices and their contexts.

use std::{
    cell::RefCell,
    ffi::c_int,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{capture::Capture, queue::Queue, *};

static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

thread_local! {
    static CONTEXTS: RefCell<Vec<&'static Device>> = const { RefCell::new(Vec::new()) };
}

/// Its address is the handle of its primary context.
#[derive(Default)]
pub(crate) struct Device {
    pub(crate) index: usize,
    pub(crate) queue: Queue,
    pub(crate) capture: Capture,
    is_retained: AtomicBool,
}

pub(crate) fn all() -> &'static [Device] {
    DEVICES.get().map_or(&[], Vec::as_slice)
}

pub(crate) fn current() -> Result<&'static Device, Status> {
    CONTEXTS.with_borrow(|stack| stack.last().copied().ok_or(INVALID_CONTEXT))
}

pub(crate) fn numbered(index: c_int) -> Result<&'static Device, Status> {
    all().get(index as usize).ok_or(INVALID_DEVICE)
}

/// For a test's controls, which may come before `cuInit`.
pub(crate) fn under_test(index: c_int) -> &'static Device {
    initialize().get(index as usize).expect("a stand-in GPU")
}

fn initialize() -> &'static [Device] {
    let device = |index| Device {
        index,
        ..Device::default()
    };
    let count = setting("KVFERRY_STAND_IN_GPUS", 8);
    DEVICES.get_or_init(|| (0..count).map(device).collect())
}

impl Device {
    fn context(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    counts::CALLS.add(1);
    match initialize() {
        _ if flags != 0 => INVALID_VALUE,
        [] => NO_DEVICE,
        _ => SUCCESS,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut c_int) -> Status {
    *count = all().len() as c_int;
    call(|| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, index: c_int) -> Status {
    call(|| numbered(index).map(|_| *device = index))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut c_int, attribute: u32, device: c_int) -> Status {
    const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;
    const READ_ONLY_HOST_REGISTER_SUPPORTED: u32 = 113;
    call(|| {
        numbered(device)?;
        *value = match attribute {
            CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM => 1,
            READ_ONLY_HOST_REGISTER_SUPPORTED => c_int::from(!refuses("read-only-pin")),
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(name: *mut u8, len: c_int, device: c_int) -> Status {
    call(|| {
        // In upper case, as the driver has it and sysfs does not.
        let text = format!("0000:{:02X}:00.0\0", 0x1A + 0x10 * numbered(device)?.index);
        require(len >= text.len() as c_int, INVALID_VALUE)?;
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { name.copy_from(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> Status {
    call(|| {
        let device = numbered(device)?;
        if !device.is_retained.swap(true, Ordering::SeqCst) {
            std::thread::spawn(|| device.queue.work());
        }
        *context = device.context();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Status {
    call(|| {
        let is_meant =
            |it: &&Device| it.context() == context && it.is_retained.load(Ordering::SeqCst);
        let device = all().iter().find(is_meant).ok_or(INVALID_CONTEXT)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(device));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: &mut usize) -> Status {
    call(|| {
        let device = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        *context = device.context();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut usize) -> Status {
    *context = current().map_or(0, Device::context);
    call(|| Ok(()))
}
