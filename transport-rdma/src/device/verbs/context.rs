//! An open device, its protection domain, and what it reports of its own accord.

use std::{
    ffi::{CStr, OsStr, c_int},
    fs, io,
    mem::MaybeUninit,
    os::{
        fd::BorrowedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::PathBuf,
    ptr::NonNull,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::ffi::{self, released};
use crate::RdmaConfig;

/// How long the kernel may take to reach this process when it removes a device.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A protection domain, with what its queue pairs need to know of the device.
#[derive(Debug)]
pub(super) struct Domain {
    pub(super) raw: NonNull<ffi::ibv_pd>,
    pub(super) context: Context,
    pub(super) attributes: ffi::ibv_device_attr,
    pub(super) config: RdmaConfig,
}

// SAFETY: see the parent module's header.
unsafe impl Send for Domain {}
// SAFETY: see the parent module's header.
unsafe impl Sync for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain held it, and so is gone.
        released("ibv_dealloc_pd", unsafe {
            ffi::ibv_dealloc_pd(self.raw.as_ptr())
        });
    }
}

/// An open device.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) raw: NonNull<ffi::ibv_context>,
    /// The device's folder in sysfs and its inode, unless sysfs is hidden.
    folder: Option<(PathBuf, u64)>,
    has_failed: AtomicBool,
    /// All of a NIC's connections report to the same queues, so this is as bad.
    has_broken_queue: AtomicBool,
    removal: Once,
}

impl Context {
    /// # Safety
    ///
    /// `raw` must be open, and have no other owner.
    pub(super) unsafe fn new(raw: NonNull<ffi::ibv_context>) -> Self {
        // SAFETY: an open context keeps its device, whose path is terminated.
        let path = unsafe { CStr::from_ptr((*raw.as_ref().device).dev_path.as_ptr()) };
        let path = PathBuf::from(OsStr::from_bytes(path.to_bytes()));
        Self {
            raw,
            folder: fs::metadata(&path).ok().map(|found| (path, found.ino())),
            has_failed: AtomicBool::new(false),
            has_broken_queue: AtomicBool::new(false),
            removal: Once::new(),
        }
    }

    /// Why nothing made in this context will work again, if that is so.
    ///
    /// A driver that cannot detach its users, such as Soft-RoCE, sends no event when its device
    /// is removed. It only takes the folder away, and then waits until they have closed it.
    pub(super) fn loss(&self) -> Option<&'static str> {
        let is_gone = |(path, inode): &(PathBuf, u64)| match fs::metadata(path) {
            Ok(found) => found.ino() != *inode,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if self.has_failed.load(Ordering::Acquire) {
            Some("the device has had a fatal error")
        } else if self.has_broken_queue.load(Ordering::Acquire) {
            Some("a completion queue has broken")
        } else {
            let has_left = self.folder.as_ref().is_some_and(is_gone);
            has_left.then_some("the device has left the system")
        }
    }

    /// Takes the `status` of destroying something through which the NIC reaches memory.
    ///
    /// A kernel that is removing a device refuses every call with `EIO`, and only then destroys
    /// each process's objects, newest first. Until its fatal event says that it has, they work.
    pub(super) fn cut_off(&self, call: &str, status: c_int) {
        released(call, status);
        if status.abs() == libc::EIO {
            self.removal.call_once(|| self.await_fatal_event());
        }
    }

    fn await_fatal_event(&self) {
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        while !self.has_failed.load(Ordering::Acquire) {
            match self.next_event() {
                Some(ffi::IBV_EVENT_DEVICE_FATAL) => self.has_failed.store(true, Ordering::Release),
                _ if Instant::now() >= deadline => {
                    tracing::error!("an RDMA device refuses calls, and may still reach memory");
                    break;
                }
                Some(_) => {}
                None => thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// The provider's entry points, which C reaches through inline functions.
    pub(super) fn ops(&self) -> ffi::ibv_context_ops {
        // SAFETY: the context is open, and its table does not change after opening.
        unsafe { (*self.raw.as_ptr()).ops }
    }

    /// Makes [`take_events`](Self::take_events) return when there are no more.
    pub(super) fn unblock_events(&self) -> io::Result<()> {
        // SAFETY: the context is open, and keeps its descriptor until it is closed.
        let events = unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).async_fd) };
        Ok(rustix::io::ioctl_fionbio(events, true)?)
    }

    /// Empties the event queue, and returns whether the state or address of a port has changed.
    /// A queue pair's troubles are left to its completions and deadlines.
    pub(super) fn take_events(&self, device: &str) -> bool {
        let mut has_changed = false;
        while let Some(kind) = self.next_event() {
            // SAFETY: the call returns a static string for any code.
            let event = unsafe { CStr::from_ptr(ffi::ibv_event_type_str(kind)) };
            tracing::debug!(device, ?event, "an RDMA device reports an event");
            match kind {
                ffi::IBV_EVENT_PORT_ACTIVE
                | ffi::IBV_EVENT_PORT_ERR
                | ffi::IBV_EVENT_GID_CHANGE
                | ffi::IBV_EVENT_LID_CHANGE
                | ffi::IBV_EVENT_PKEY_CHANGE => has_changed = true,
                ffi::IBV_EVENT_DEVICE_FATAL => self.has_failed.store(true, Ordering::Release),
                ffi::IBV_EVENT_CQ_ERR => self.has_broken_queue.store(true, Ordering::Release),
                _ => {}
            }
        }
        has_changed
    }

    fn next_event(&self) -> Option<ffi::ibv_event_type> {
        let mut event = MaybeUninit::<ffi::ibv_async_event>::zeroed();
        // SAFETY: the context is open, and zeros are a valid event. One that was taken is
        // acknowledged at once, or destroying its subject would wait for it.
        unsafe {
            (ffi::ibv_get_async_event(self.raw.as_ptr(), event.as_mut_ptr()) == 0).then(|| {
                ffi::ibv_ack_async_event(event.as_mut_ptr());
                event.assume_init_ref().event_type
            })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the domain was the only owner, and has been deallocated.
        released("ibv_close_device", unsafe {
            ffi::ibv_close_device(self.raw.as_ptr())
        });
    }
}
