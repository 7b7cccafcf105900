use std::{
    io,
    pin::Pin,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
    thread::{self, Thread},
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::Notify,
};

/// After a call the background thread stays away for one or two of these, since calls come in runs.
const GRACE: Duration = Duration::from_millis(2);
/// A call polls for this long before it sleeps. Waking takes a third of a round trip on one host.
const SPIN: Duration = Duration::from_micros(400);

/// A single-threaded runtime that the thread of a blocking call drives itself. Between calls a
/// background thread does.
///
/// Make it the [`tcp_lead_runtime`](crate::EngineConfig::tcp_lead_runtime), and run a store's client
/// on it. A small get then wakes no other thread, which would take as long as its two round trips.
#[derive(Debug)]
pub struct LeadRuntime {
    runtime: Runtime,
    background: OnceLock<Thread>,
    is_background_driving: AtomicBool,
    has_had_a_call: AtomicBool,
    unattended: AtomicUsize,
    step_aside: Notify,
}

/// Keeps the background thread of a [`LeadRuntime`] at work until it is dropped.
#[derive(Debug)]
pub struct Unattended(&'static LeadRuntime);

impl LeadRuntime {
    /// Starts one that lasts as long as the process. Its thread calls `on_thread_start` first.
    pub fn start(on_thread_start: fn()) -> io::Result<&'static Self> {
        let lead: &Self = Box::leak(Box::new(Self {
            runtime: Builder::new_current_thread().enable_all().build()?,
            background: OnceLock::new(),
            is_background_driving: AtomicBool::new(false),
            has_had_a_call: AtomicBool::new(false),
            unattended: AtomicUsize::new(0),
            step_aside: Notify::new(),
        }));
        let builder = thread::Builder::new().name("kvferry-lead".into());
        let background = builder.spawn(move || {
            on_thread_start();
            lead.drive_between_calls();
        })?;
        lead.background.get_or_init(|| background.thread().clone());
        Ok(lead)
    }

    /// For spawning on it.
    pub fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    /// For a task that no blocking call waits for, so that it does not stall after each call.
    pub fn unattended(&'static self) -> Unattended {
        self.unattended.fetch_add(1, SeqCst);
        self.background.get().map(Thread::unpark);
        Unattended(self)
    }

    /// Drives the runtime until `future` is ready, or for about `timeout`. If another thread is
    /// driving, this one only waits, and takes over when that one leaves. It panics in async code.
    pub fn drive<F: Future>(&self, future: Pin<&mut F>, timeout: Duration) -> Poll<F::Output> {
        self.has_had_a_call.store(true, SeqCst);
        if self.unattended.load(SeqCst) == 0 && self.is_background_driving.swap(false, SeqCst) {
            self.step_aside.notify_one();
        }
        let spin_then_sleep = async {
            let started = Instant::now();
            while started.elapsed() < SPIN {
                tokio::task::yield_now().await;
                // The answer may have to come from a process that is waiting for this core.
                thread::yield_now();
            }
            tokio::time::sleep(timeout).await;
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                output = future => Poll::Ready(output),
                () = spin_then_sleep => Poll::Pending,
            }
        })
    }

    fn drive_between_calls(&self) {
        loop {
            self.is_background_driving.store(true, SeqCst);
            self.runtime.block_on(self.step_aside.notified());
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

#[cfg(test)]
mod tests {
    use std::{future, pin::pin, sync::mpsc};

    use super::*;

    #[test]
    fn tasks_run_on_the_caller_during_a_call_and_go_on_after_it() {
        let lead = LeadRuntime::start(|| ()).unwrap();
        let never = pin!(future::pending::<()>());
        assert!(lead.drive(never, Duration::ZERO).is_pending());

        let runs_here = async {
            let where_run = || tokio::spawn(async { thread::current().id() });
            while where_run().await.unwrap() != thread::current().id() {}
        };
        let mut runs_here = pin!(runs_here);
        let mut calls = (0..3000).map(|_| lead.drive(runs_here.as_mut(), 5 * GRACE));
        assert!(calls.any(|polled| polled.is_ready()));

        let (sender, ran) = mpsc::channel();
        lead.handle().spawn(async move { sender.send(()) });
        ran.recv_timeout(te_testkit::TIMEOUT).unwrap();
    }
}
