//! The process's tokio runtimes, and waiting for them from Python.
//!
//! A call's future is polled on the calling thread, so a call costs no task and no hand-over.

use std::{
    cell::Cell,
    io,
    num::NonZero,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::{exceptions::PyOSError, prelude::*};
use tokio::runtime::{Builder, Handle, Runtime};
use transfer_engine::LeadRuntime;

use crate::process::{self, PerProcess};

/// How often a blocked main thread lets Python handle signals.
const SIGNAL_TICK: Duration = Duration::from_millis(50);
/// A host runs a process for each GPU, and these threads are enough to fill any TCP link.
const MAX_WORKERS: usize = 16;

static RUNTIME: PerProcess<io::Result<Runtime>> = PerProcess::new();
static LEAD: PerProcess<io::Result<&LeadRuntime>> = PerProcess::new();

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// This process's runtime, which starts on first use and is never shut down.
pub(crate) fn handle() -> PyResult<&'static Handle> {
    let started = RUNTIME.cell().get_or_init(|| {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        Builder::new_multi_thread()
            .worker_threads(cpus.min(MAX_WORKERS))
            .thread_name("kvferry")
            .on_thread_start(|| IS_WORKER.set(true))
            .enable_all()
            .build()
    });
    started.as_ref().map(Runtime::handle).map_err(cannot_start)
}

/// This process's runtime for the store's calls, its master and its first connection to each donor.
pub(crate) fn lead_runtime() -> PyResult<&'static LeadRuntime> {
    let start = || LeadRuntime::start(|| IS_WORKER.set(true));
    let started = LEAD.cell().get_or_init(start);
    started.as_ref().copied().map_err(cannot_start)
}

fn cannot_start(error: &io::Error) -> PyErr {
    PyOSError::new_err(format!("cannot start kvferry's threads: {error}"))
}

/// Runs `future` with the GIL released. If a signal's handler raises, as Ctrl-C's does, the future
/// is dropped and that exception returned.
///
/// If the future held the caller's memory, wait for its [`Loan`](crate::memory::Loan) before
/// raising.
pub(crate) fn block_on<F>(py: Python<'_>, future: F) -> PyResult<F::Output>
where
    F: Future<Output: Send> + Send,
{
    let runtime = handle()?;
    interruptible(py, future, |future| {
        let _entered = runtime.enter();
        drive(future, process::is_main_thread)
    })
}

/// [`block_on`] for a future whose work is on the [`lead_runtime`].
pub(crate) fn lead<F>(py: Python<'_>, future: F) -> PyResult<F::Output>
where
    F: Future<Output: Send> + Send,
{
    lead_runtime()?;
    // Asked for each time: a child that a signal's handler forked must not read its parent's sockets.
    interruptible(py, future, |future| {
        let was_worker = IS_WORKER.replace(true);
        let polled = lead_runtime().map_or(Poll::Pending, |lead| lead.drive(future, SIGNAL_TICK));
        IS_WORKER.set(was_worker);
        polled
    })
}

fn interruptible<F>(
    py: Python<'_>,
    future: F,
    drive: impl Fn(Pin<&mut F>) -> Poll<F::Output> + Sync,
) -> PyResult<F::Output>
where
    F: Future<Output: Send> + Send,
{
    let runtime = handle()?;
    let mut future = pin!(Some(future));
    loop {
        let polled = py.detach(|| {
            let polled = drive(future.as_mut().as_pin_mut().expect("it ends only below"));
            if polled.is_ready() {
                let _entered = runtime.enter();
                future.set(None);
            }
            polled
        });
        if let Poll::Ready(output) = polled {
            return Ok(output);
        }
        if let Err(interrupt) = py.check_signals() {
            py.detach(|| {
                let _entered = runtime.enter();
                future.set(None);
            });
            return Err(interrupt);
        }
    }
}

/// Runs `future` to its end with the GIL released, whatever signals come. For work that is short,
/// and must not be left half done.
pub(crate) fn wait<F>(py: Python<'_>, future: F) -> F::Output
where
    F: Future<Output: Send> + Send,
{
    py.detach(|| drive_to_end(future))
}

/// [`wait`] for destructors. On a thread of the runtime, which must not block, it only starts.
pub(crate) fn finish(future: impl Future<Output = ()> + Send + 'static) {
    match IS_WORKER.get() {
        true => drop(tokio::spawn(future)),
        false => without_gil(|| drive_to_end(future)),
    }
}

/// Does `work` inside the runtime and with the GIL released, whether or not this thread holds it.
pub(crate) fn without_gil(work: impl FnOnce() + Send) {
    let mut work = Some(work);
    let mut run = || {
        let _entered = started().map(Handle::enter);
        work.take().map(|work| work())
    };
    if IS_WORKER.get() || Python::try_attach(|py| py.detach(&mut run)).is_none() {
        run();
    }
}

fn started() -> Option<&'static Handle> {
    Some(RUNTIME.cell().get()?.as_ref().ok()?.handle())
}

fn drive_to_end<F: Future>(future: F) -> F::Output {
    let _entered = started().map(Handle::enter);
    match drive(pin!(future), || false) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("it never pauses"),
    }
}

/// Polls until the future is ready, or until `should_pause` says so at a tick.
fn drive<F: Future>(mut future: Pin<&mut F>, should_pause: fn() -> bool) -> Poll<F::Output> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut context = Context::from_waker(&waker);
    let mut tick = Instant::now() + SIGNAL_TICK;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Poll::Ready(output);
        }
        let now = Instant::now();
        if now >= tick {
            if should_pause() {
                return Poll::Pending;
            }
            tick = now + SIGNAL_TICK;
        }
        thread::park_timeout(tick - now);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
