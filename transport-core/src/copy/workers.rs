use std::{
    cell::Cell,
    collections::VecDeque,
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Device;

/// How long a thread stays when it has nothing to do.
const LINGER: Duration = Duration::from_secs(10);

thread_local! {
    /// The workers that this thread is one of, until its job has spawned another.
    static FREE_FOR: Cell<*const Shared> = const { Cell::new(ptr::null()) };
}

type Job = Box<dyn FnOnce() + Send>;

/// Threads that start when there is work, and take jobs in the order that they came.
pub(super) struct Workers(Arc<Shared>);

struct Shared {
    name: &'static str,
    limit: usize,
    device: Option<&'static dyn Device>,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    is_closed: bool,
}

impl Workers {
    /// Up to `limit` threads, which serve `device` alone if there is one.
    pub(super) fn new(
        name: &'static str,
        limit: usize,
        device: Option<&'static dyn Device>,
    ) -> Self {
        Self(Arc::new(Shared {
            name,
            limit,
            device,
            state: Mutex::default(),
            has_work: Condvar::new(),
        }))
    }

    /// A job may spawn its successor as its last act. Its thread then takes the next, and none is
    /// woken.
    pub(super) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if FREE_FOR.replace(ptr::null()) == Arc::as_ptr(&self.0) {
            return state.jobs.push_back(Box::new(job));
        }
        if state.jobs.len() >= state.idle && state.threads < self.0.limit {
            let (shared, name) = (self.0.clone(), self.0.name.to_owned());
            let started = thread::Builder::new().name(name).spawn(|| shared.start());
            state.threads += usize::from(started.is_ok());
        }
        state.jobs.push_back(Box::new(job));
        if state.threads == 0 {
            // The process is out of threads. Blocking the caller is better than never finishing.
            state.threads += 1;
            return self.0.work(state, Duration::ZERO);
        }
        drop(state);
        self.0.has_work.notify_one();
    }
}

impl Shared {
    fn start(self: Arc<Self>) {
        if let Some(device) = self.device {
            device.adopt_thread();
        }
        self.work(self.state.lock(), LINGER);
    }

    fn work(&self, mut state: MutexGuard<'_, State>, linger: Duration) {
        loop {
            state.idle += 1;
            let has_to_wait = |state: &mut State| state.jobs.is_empty() && !state.is_closed;
            (self.has_work).wait_while_for(&mut state, has_to_wait, linger);
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return FREE_FOR.set(ptr::null());
            };
            FREE_FOR.set(self);
            // Whoever waits for a job that panics sees it dropped.
            let _ = MutexGuard::unlocked(&mut state, || panic::catch_unwind(AssertUnwindSafe(job)));
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.has_work.notify_all();
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workers({} of {})", self.0.limit, self.0.name)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        sync::{Barrier, mpsc},
    };

    use super::*;

    #[test]
    fn jobs_get_threads_up_to_the_limit_and_outlast_a_panic_and_their_workers() {
        let (workers, together) = (Workers::new("test", 3, None), Arc::new(Barrier::new(3)));
        let (sender, ran_on) = mpsc::channel();
        workers.spawn(|| panic!("a job's own fault"));
        for _ in 0..30 {
            let (together, sender) = (together.clone(), sender.clone());
            workers.spawn(move || {
                together.wait();
                sender.send(thread::current().id()).unwrap();
            });
        }
        drop((workers, sender));
        let ran_on: Vec<_> = ran_on.iter().collect();
        let threads: HashSet<_> = ran_on.iter().collect();
        assert_eq!((ran_on.len(), threads.len()), (30, 3));
    }
}
