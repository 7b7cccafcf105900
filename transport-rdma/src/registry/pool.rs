//! The threads that share out slow calls.

use std::thread;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A bound on the helper threads of all callers together.
///
/// A caller works too, so it never waits for another's helpers. They last for one call, so an idle
/// node has none.
#[derive(Debug)]
pub(super) struct Pool {
    spare_helpers: Semaphore,
}

impl Pool {
    /// A pool that gives a lone caller up to `threads` threads, its own included.
    pub(super) fn new(threads: usize) -> Self {
        Self {
            spare_helpers: Semaphore::new(threads - 1),
        }
    }

    /// Does all `jobs`, on up to `threads` threads. They are started in order.
    pub(super) fn run<J: Send>(
        &self,
        threads: usize,
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(J) + Sync,
    ) {
        let jobs = Mutex::new(jobs.peekable());
        let next = || jobs.lock().next();
        let drain = || std::iter::from_fn(next).for_each(&work);
        thread::scope(|scope| {
            for _ in 1..threads {
                let permit = self.spare_helpers.try_acquire().ok();
                let Some(permit) = permit.filter(|_| jobs.lock().peek().is_some()) else {
                    break;
                };
                let help = move || {
                    let _permit = permit;
                    drain();
                };
                let helper = thread::Builder::new().name("rdma-register".into());
                // A process that is out of threads makes do with those it has.
                if helper.spawn_scoped(scope, help).is_err() {
                    break;
                }
            }
            drain();
        });
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering},
        time::Duration,
    };

    use super::*;

    #[test]
    fn callers_share_the_helpers_and_give_them_back() {
        const CALLERS: usize = 3;
        let pool = Pool::new(4);
        let [busy, peak, done] = [0; 3].map(AtomicUsize::new);
        let work = |_| {
            peak.fetch_max(busy.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            thread::sleep(Duration::from_millis(1));
            busy.fetch_sub(1, Ordering::SeqCst);
            done.fetch_add(1, Ordering::SeqCst);
        };
        thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| pool.run(usize::MAX, 0..100, work));
            }
        });
        assert_eq!(done.into_inner(), CALLERS * 100);
        assert!(peak.into_inner() <= CALLERS + 3);
        assert_eq!(pool.spare_helpers.available_permits(), 3);
    }
}
