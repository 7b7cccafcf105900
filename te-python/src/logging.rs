//! Sends tracing's events, and the causes of error codes, to Python's logger `kvferry`.
//!
//! The threads that move data only queue their events. A thread of this module waits for the GIL.

use std::{
    fmt,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use pyo3::{intern, prelude::*};
use te_cli::LogQueue;
use te_net::text::one_line;
use tracing::Level;
use transfer_engine::TransferError;

use crate::process::{self, PerProcess};

/// How soon a change of the logger's level to `DEBUG` or below is noticed, and how often
/// suppressed lines are counted.
const TICK: Duration = Duration::from_secs(1);
/// How long the exit waits for handlers that run on other threads.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static LOG: PerProcess<Log> = PerProcess::new();
/// Events below this Python level are not even formatted. Those from `INFO` up are rare, so they
/// are always left to the logger.
static THRESHOLD: AtomicI64 = AtomicI64::new(number(Level::INFO));

#[derive(Default)]
struct Log {
    queue: LogQueue,
    /// How many threads are inside Python's `logging` on this module's behalf.
    delivering: AtomicUsize,
    is_closed: AtomicBool,
}

/// Applies `MC_LOG_LEVEL` and starts forwarding events. It may be repeated, and fails for a level
/// that cannot be understood.
///
/// The import does not do this, since the `kvferry` command has a subscriber of its own.
pub(crate) fn start(py: Python<'_>) -> PyResult<transfer_engine::Result<()>> {
    if let Some(refusal) = helper(py)?.call_method0("apply_environment")?.extract()? {
        return Ok(Err(TransferError::Invalid(refusal).into()));
    }
    let is_wanted = |level| number(level) >= THRESHOLD.load(Ordering::Relaxed);
    LogQueue::subscribe(|| &Log::get().queue, is_wanted);
    let log = Log::get();
    if log.queue.reader.get().is_none() {
        let builder = thread::Builder::new().name("kvferry-log".to_owned());
        let reader = builder.spawn(|| log.forward())?;
        log.queue.reader.get_or_init(|| reader.thread().clone());
    }
    log.deliver(py, None).map(Ok)
}

/// Logs `message` before it returns, after the events that are queued.
pub(crate) fn log(py: Python<'_>, level: Level, message: impl fmt::Display) -> PyResult<()> {
    Log::get().deliver(py, Some((level, message.to_string())))
}

/// Logs, as an error, why `call` gives `code`, and returns that.
pub(crate) fn failed<T: fmt::Display>(
    py: Python<'_>,
    call: &str,
    code: T,
    cause: impl fmt::Display,
) -> PyResult<T> {
    let message = format_args!("{call} returns {code}: {cause}");
    log(py, Level::ERROR, message)?;
    Ok(code)
}

/// Delivers what is left. From then on only the main thread logs: Python ends any other that
/// runs during its exit by unwinding, which would abort the process if it reached Rust.
pub(crate) fn close(py: Python<'_>) -> PyResult<()> {
    let log = Log::get();
    log.is_closed.store(true, Ordering::SeqCst);
    py.detach(|| {
        let started = Instant::now();
        while log.delivering.load(Ordering::SeqCst) > 0 && started.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    });
    log.queue.count_suppressed();
    log.deliver(py, None)
}

impl Log {
    fn get() -> &'static Self {
        LOG.cell().get_or_init(Self::default)
    }

    fn forward(&self) {
        let mut counted = Instant::now();
        while !self.is_closed.load(Ordering::SeqCst) {
            if counted.elapsed() >= TICK {
                self.queue.count_suppressed();
                counted = Instant::now();
            }
            Python::try_attach(|py| {
                if let Err(error) = self.deliver(py, None) {
                    error.write_unraisable(py, None);
                }
            });
            thread::park_timeout(TICK);
        }
    }

    fn deliver(&self, py: Python<'_>, last: Option<(Level, String)>) -> PyResult<()> {
        if self.is_closed.load(Ordering::SeqCst) && !process::is_main_thread() {
            return Ok(());
        }
        let records: Vec<_> = (self.queue.take().into_iter().chain(last))
            .map(|(level, text)| (number(level), one_line(&text)))
            .collect();

        self.delivering.fetch_add(1, Ordering::SeqCst);
        let level = helper(py).and_then(|it| it.call_method1(intern!(py, "deliver"), (records,)));
        self.delivering.fetch_sub(1, Ordering::SeqCst);
        let level: i64 = level?.extract()?;
        THRESHOLD.store(level.min(number(Level::INFO)), Ordering::Relaxed);
        Ok(())
    }
}

fn helper(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    // Kept, since nothing can be imported late in the exit.
    static HELPER: OnceLock<Py<PyModule>> = OnceLock::new();
    if let Some(helper) = HELPER.get() {
        return Ok(helper.bind(py));
    }
    let helper = py.import("kvferry._logging")?.unbind();
    Ok(HELPER.get_or_init(|| helper).bind(py))
}

const fn number(level: Level) -> i64 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}
