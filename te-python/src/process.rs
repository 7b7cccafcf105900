//! Keeps a forked child away from its parent's state.
//!
//! The child has none of the parent's threads, but shares its sockets, its epoll set and its
//! devices. Using them would hang the child, and dropping them would harm the parent.

use std::{
    io,
    marker::PhantomData,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, AtomicU32, Ordering},
    },
};

static FORKS: AtomicU32 = AtomicU32::new(0);

pub(crate) fn count_forks() -> io::Result<()> {
    extern "C" fn in_child() {
        store_client::embedded::close_inherited_names();
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler is async-signal-safe, and Python never unloads a module.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// How many forks lie between the import and this process.
pub(crate) fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// Whether this is the one thread on which Python handles signals, and exits.
pub(crate) fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// A static that each process fills for itself, and never drops.
#[derive(Debug)]
pub(crate) struct PerProcess<T: 'static> {
    latest: AtomicPtr<ForkCell<T>>,
    shares: PhantomData<&'static ForkCell<T>>,
}

#[derive(Debug)]
struct ForkCell<T> {
    forks: u32,
    value: OnceLock<T>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self {
            latest: AtomicPtr::new(ptr::null_mut()),
            shares: PhantomData,
        }
    }

    /// This process's value, if it has one.
    pub(crate) fn get(&self) -> Option<&'static T> {
        Self::own(self.latest.load(Ordering::Acquire))?.get()
    }

    /// This process's cell. It takes no lock, which a thread of the parent might have held.
    pub(crate) fn cell(&self) -> &'static OnceLock<T> {
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            if let Some(cell) = Self::own(latest) {
                return cell;
            }
            let (forks, value) = (forks(), OnceLock::new());
            let fresh = Box::into_raw(Box::new(ForkCell { forks, value }));
            // The loser of a race leaks its empty cell.
            let _ =
                (self.latest).compare_exchange(latest, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn own(latest: *mut ForkCell<T>) -> Option<&'static OnceLock<T>> {
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        let cell = unsafe { latest.as_ref() }?;
        (cell.forks == forks()).then_some(&cell.value)
    }
}
