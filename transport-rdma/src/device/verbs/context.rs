//! An open device, its protection domain, and what it reports of its own accord.

use std::{
    ffi::{CStr, OsStr},
    fs, io,
    mem::MaybeUninit,
    os::{
        fd::BorrowedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::PathBuf,
    ptr::NonNull,
    sync::OnceLock,
};

use super::ffi::{self, released};
use crate::RdmaConfig;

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
    fatal_event: OnceLock<&'static str>,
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
            fatal_event: OnceLock::new(),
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
        let has_left = || self.folder.as_ref().is_some_and(is_gone);
        let event = self.fatal_event.get().copied();
        event.or_else(|| has_left().then_some("the device has left the system"))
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
                ffi::IBV_EVENT_DEVICE_FATAL => {
                    _ = self.fatal_event.set("the device has had a fatal error");
                }
                // All of a NIC's connections report to the same queues.
                ffi::IBV_EVENT_CQ_ERR => {
                    _ = self.fatal_event.set("a completion queue has broken");
                }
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
