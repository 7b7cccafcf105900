//! The log of a program that embeds the libraries and has a logger of its own, which may block.

use std::{
    fmt::{self, Write},
    mem,
    sync::OnceLock,
    thread::Thread,
    time::Instant,
};

use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, subscriber::Interest};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
};

use super::throttle::{Suppressed, Throttle};

const MAX_QUEUED: usize = 4096;
/// The starts of this project's crate names. Other crates are heard only when they warn.
const OWN_CRATES: &str = "kvferry memory_cuda metadata store_ te_ transfer_engine transport_";

/// Events at a limited rate, which wait for a reader so that the threads that move data need not.
#[derive(Debug, Default)]
pub struct LogQueue {
    /// The thread that is unparked for each event.
    pub reader: OnceLock<Thread>,
    queued: Mutex<Queued>,
    throttle: Throttle,
}

#[derive(Debug, Default)]
struct Queued {
    records: Vec<(Level, String)>,
    dropped: usize,
}

impl LogQueue {
    /// Sends every event whose level `is_wanted` to `queue`, unless there is a subscriber already.
    /// The queue is asked for each time, since a forked child needs another.
    pub fn subscribe(
        queue: fn() -> &'static Self,
        is_wanted: impl Fn(Level) -> bool + Send + Sync + 'static,
    ) {
        let subscriber = tracing_subscriber::registry().with(Enqueue { queue, is_wanted });
        let _ = tracing::subscriber::set_global_default(subscriber);
    }

    /// The records that are queued, and a warning if some found no room.
    pub fn take(&self) -> Vec<(Level, String)> {
        let mut queued = mem::take(&mut *self.queued.lock());
        if let dropped @ 1.. = queued.dropped {
            let message = format!("{dropped} log records were dropped, as they came too fast");
            queued.records.push((Level::WARN, message));
        }
        queued.records
    }

    /// Queues a warning for each place whose events were suppressed since the last call.
    pub fn count_suppressed(&self) {
        for Suppressed { site, lines } in self.throttle.take_suppressed() {
            let message = format!("{} site={site:?} lines={lines}", Suppressed::MESSAGE);
            self.push(Level::WARN, message);
        }
    }

    fn push(&self, level: Level, message: String) {
        let mut queued = self.queued.lock();
        match queued.records.len() < MAX_QUEUED {
            true => queued.records.push((level, message)),
            false => queued.dropped += 1,
        }
        drop(queued);
        self.reader.get().map(Thread::unpark);
    }
}

struct Enqueue<F> {
    queue: fn() -> &'static LogQueue,
    is_wanted: F,
}

impl<S: Subscriber, F: Fn(Level) -> bool + 'static> Layer<S> for Enqueue<F> {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        let is_own = (OWN_CRATES.split(' ')).any(|name| site.target().starts_with(name));
        match site.is_event() && (is_own || *site.level() <= Level::WARN) {
            true => Interest::sometimes(),
            false => Interest::never(),
        }
    }

    fn enabled(&self, site: &Metadata<'_>, _: Context<'_, S>) -> bool {
        (self.is_wanted)(*site.level())
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let queue = (self.queue)();
        if !queue.throttle.admits(event.metadata(), Instant::now()) {
            return;
        }
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        queue.push(*event.metadata().level(), message + &fields);
    }
}
