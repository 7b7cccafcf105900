//! Sends tracing's events, and the causes of error codes, to Python's logger `kvferry`.
//!
//! The threads that move data only queue their events. A thread of this module waits for the GIL.

use std::{
    fmt::{self, Write},
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*};
use te_cli::{Throttle, one_line};
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span, subscriber::Interest};

use crate::process::{self, PerProcess};

const MAX_QUEUED: usize = 4096;
/// How soon a change of the logger's level to `DEBUG` or below is noticed, and how often
/// suppressed lines are counted.
const TICK: Duration = Duration::from_secs(1);
/// How long the exit waits for handlers that run on other threads.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// The starts of this project's crate names. Other crates are heard only when they warn.
const OWN_CRATES: [&str; 7] = [
    "kvferry",
    "memory_cuda",
    "metadata",
    "store_",
    "te_",
    "transfer_engine",
    "transport_",
];

static LOG: PerProcess<Log> = PerProcess::new();
/// Events below this Python level are not even formatted. Those from `INFO` up are rare, so they
/// are always left to the logger.
static THRESHOLD: AtomicU8 = AtomicU8::new(number(Level::INFO));

#[derive(Default)]
struct Log {
    queue: Mutex<Queue>,
    throttle: Throttle,
    courier: OnceLock<Thread>,
    /// How many threads are inside Python's `logging` on this module's behalf.
    delivering: AtomicUsize,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct Queue {
    records: Vec<(Level, String)>,
    dropped: usize,
}

/// Applies `MC_LOG_LEVEL` and starts forwarding events. It may be repeated.
///
/// The import does not do this, since the `kvferry` command has a subscriber of its own.
pub(crate) fn start(py: Python<'_>) -> PyResult<()> {
    helper(py)?.call_method0("apply_environment")?;
    let _ = tracing::subscriber::set_global_default(Forwarder);
    let log = Log::get();
    if log.courier.get().is_none() {
        let builder = thread::Builder::new().name("kvferry-log".to_owned());
        let courier = builder.spawn(|| log.carry())?;
        log.courier.get_or_init(|| courier.thread().clone());
    }
    log.deliver(py, None)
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
        while log.delivering.load(Ordering::SeqCst) > 0 && started.elapsed() < EXIT_PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    });
    log.queue_suppressed();
    log.deliver(py, None)
}

impl Log {
    fn get() -> &'static Self {
        LOG.cell().get_or_init(Self::default)
    }

    fn push(&self, level: Level, message: String) {
        let mut queue = self.queue.lock();
        match queue.records.len() < MAX_QUEUED {
            true => queue.records.push((level, message)),
            false => queue.dropped += 1,
        }
        drop(queue);
        self.courier.get().map(Thread::unpark);
    }

    fn queue_suppressed(&self) {
        for suppressed in self.throttle.take_suppressed() {
            self.push(Level::WARN, suppressed.to_string());
        }
    }

    fn carry(&self) {
        let mut counted = Instant::now();
        while !self.is_closed.load(Ordering::SeqCst) {
            if counted.elapsed() >= TICK {
                self.queue_suppressed();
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
        let Queue { records, dropped } = mem::take(&mut *self.queue.lock());
        let gap = (dropped > 0).then(|| {
            let message = format!("{dropped} log records were dropped, as they came too fast");
            (Level::WARN, message)
        });
        let records = records.into_iter().chain(gap).chain(last);
        let records: Vec<_> = records
            .map(|(level, text)| (number(level), one_line(&text)))
            .collect();

        self.delivering.fetch_add(1, Ordering::SeqCst);
        let level = helper(py).and_then(|it| it.call_method1(intern!(py, "deliver"), (records,)));
        self.delivering.fetch_sub(1, Ordering::SeqCst);
        let threshold = level?
            .extract::<i64>()?
            .clamp(0, number(Level::INFO).into());
        THRESHOLD.store(threshold as u8, Ordering::Relaxed);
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

const fn number(level: Level) -> u8 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

/// Queues events, and has no use for spans.
struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        let is_own = (OWN_CRATES.iter()).any(|name| site.target().starts_with(name));
        match site.is_event() && (is_own || *site.level() <= Level::WARN) {
            true => Interest::sometimes(),
            false => Interest::never(),
        }
    }

    fn enabled(&self, site: &Metadata<'_>) -> bool {
        number(*site.level()) >= THRESHOLD.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let log = Log::get();
        if !log.throttle.admits(event.metadata(), Instant::now()) {
            return;
        }
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        log.push(*event.metadata().level(), message + &fields);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
