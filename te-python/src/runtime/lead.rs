//! A single-threaded runtime that the thread of a blocking call drives itself.
//!
//! It has the store's calls, the connection to the master, and the first TCP connection to each
//! donor. So a small get wakes no other thread of the process, which would take as long as its two
//! round trips do. Between calls a deputy thread drives it.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::Notify,
};

use super::{IS_WORKER, SIGNAL_TICK, cannot_start};
use crate::process::PerProcess;

/// After a call the deputy stays away for one or two of these, since calls come in runs.
const GRACE: Duration = Duration::from_millis(2);
/// A call polls for this long before it sleeps. Waking takes a third of a round trip on one host.
const SPIN: Duration = Duration::from_micros(400);

static LEAD: PerProcess<io::Result<Lead>> = PerProcess::new();

#[derive(Debug)]
pub(crate) struct Lead {
    shared: Arc<Shared>,
    deputy: Thread,
}

#[derive(Debug)]
struct Shared {
    runtime: Runtime,
    is_deputy_driving: AtomicBool,
    has_had_a_call: AtomicBool,
    unattended: AtomicUsize,
    relief: Notify,
}

/// Keeps the deputy at work, for a call whose own thread does not drive.
#[derive(Debug)]
pub(crate) struct Unattended(&'static Shared);

impl Lead {
    /// This process's, which starts on first use and is never shut down.
    pub(crate) fn get() -> PyResult<&'static Self> {
        LEAD.cell()
            .get_or_init(Self::start)
            .as_ref()
            .map_err(cannot_start)
    }

    fn start() -> io::Result<Self> {
        let shared = Arc::new(Shared {
            runtime: Builder::new_current_thread().enable_all().build()?,
            is_deputy_driving: AtomicBool::new(false),
            has_had_a_call: AtomicBool::new(false),
            unattended: AtomicUsize::new(0),
            relief: Notify::new(),
        });
        let theirs = shared.clone();
        let deputy = thread::Builder::new().name("kvferry-lead".into());
        let deputy = deputy.spawn(move || theirs.deputise())?.thread().clone();
        Ok(Self { shared, deputy })
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.shared.runtime.handle()
    }

    pub(crate) fn unattended(&'static self) -> Unattended {
        self.shared.unattended.fetch_add(1, SeqCst);
        self.deputy.unpark();
        Unattended(&self.shared)
    }

    /// Drives the runtime until `future` is ready, or it is time to look for signals. If another
    /// thread is driving, this one only waits, and takes over when that one leaves.
    pub(super) fn drive<F: Future>(&self, mut future: Pin<&mut F>) -> Poll<F::Output> {
        let shared = &self.shared;
        shared.has_had_a_call.store(true, SeqCst);
        if shared.unattended.load(SeqCst) == 0 && shared.is_deputy_driving.swap(false, SeqCst) {
            shared.relief.notify_one();
        }
        let patience = async {
            let started = Instant::now();
            while started.elapsed() < SPIN {
                tokio::task::yield_now().await;
                // The answer may have to come from a process that is waiting for this core.
                thread::yield_now();
            }
            tokio::time::sleep(SIGNAL_TICK).await;
        };
        let was_worker = IS_WORKER.replace(true);
        let polled = shared.runtime.block_on(async {
            tokio::select! {
                biased;
                output = &mut future => Poll::Ready(output),
                () = patience => Poll::Pending,
            }
        });
        IS_WORKER.set(was_worker);
        polled
    }
}

impl Shared {
    fn deputise(&self) {
        IS_WORKER.set(true);
        loop {
            self.is_deputy_driving.store(true, SeqCst);
            self.runtime.block_on(self.relief.notified());
            while self.unattended.load(SeqCst) == 0 && self.has_had_a_call.swap(false, SeqCst) {
                thread::park_timeout(GRACE);
            }
        }
    }
}

impl Drop for Unattended {
    fn drop(&mut self) {
        self.0.unattended.fetch_sub(1, SeqCst);
    }
}
