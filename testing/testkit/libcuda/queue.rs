//! The work of a device's streams, which a thread does a little later: each stream's in order,
//! and the streams in none.

use std::{
    cell::Cell,
    collections::VecDeque,
    ffi::c_int,
    ops::Range,
    sync::{Condvar, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use crate::*;

/// Long enough for a caller that does not wait to see the old bytes.
const DELAY: Duration = Duration::from_micros(200);

/// The lane of the legacy stream, which every device has from the start.
pub(crate) const LEGACY_LANE: usize = 0;

thread_local! {
    /// Whether this is a thread that runs host functions.
    pub(crate) static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) enum Job {
    /// A copy, a batch or a kernel.
    Copy(Box<dyn FnOnce() -> Result<(), Status> + Send>),
    Fill(Box<dyn FnOnce() + Send>),
    /// It may block, so it gets a thread of its own.
    HostFunction(Box<dyn FnOnce() + Send>),
}

/// The jobs of a stream up to some moment.
#[derive(Clone, Default)]
pub(crate) struct Mark {
    lane: usize,
    /// Their numbers, less those whose outcome had been reported by that moment.
    jobs: Range<usize>,
}

impl Mark {
    pub(crate) fn forget_failures(&mut self) {
        self.jobs.start = self.jobs.end;
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    runnable: Condvar,
    finished: Condvar,
}

struct State {
    lanes: Vec<Lane>,
    is_held: bool,
    is_failing: bool,
}

/// The jobs of one stream, which are numbered from 0.
#[derive(Default)]
struct Lane {
    waiting: VecDeque<Job>,
    started: usize,
    finished: usize,
    reported: usize,
    failures: Vec<(usize, Status)>,
}

impl Queue {
    pub(crate) fn add_lane(&self) -> usize {
        let lanes = &mut self.lock().lanes;
        lanes.push(Lane::default());
        lanes.len() - 1
    }

    pub(crate) fn push(&self, lane: usize, job: Job) {
        self.lock().lanes[lane].waiting.push_back(job);
        self.runnable.notify_one();
    }

    pub(crate) fn mark(&self, lane: usize) -> Mark {
        let state = self.lock();
        let jobs = state.lanes[lane].reported..state.lanes[lane].pushed();
        Mark { lane, jobs }
    }

    pub(crate) fn poll(&self, mark: &Mark) -> Result<(), Status> {
        let lane = &mut self.lock().lanes[mark.lane];
        require(lane.finished >= mark.jobs.end, NOT_READY)?;
        lane.report(&mark.jobs)
    }

    pub(crate) fn wait(&self, mark: &Mark) -> Result<(), Status> {
        let is_busy = |state: &mut State| state.lanes[mark.lane].finished < mark.jobs.end;
        drop(self.finished.wait_while(self.lock(), is_busy));
        self.poll(mark)
    }

    pub(crate) fn work(&'static self) -> ! {
        IS_WORKER.set(true);
        loop {
            let is_idle = |state: &mut State| state.ready_lanes().next().is_none();
            let state = self.runnable.wait_while(self.lock(), is_idle).unwrap();
            // Jobs that come from now on have a delay of their own to sit out.
            let due: Vec<_> = state.lanes.iter().map(Lane::pushed).collect();
            drop(state);
            thread::sleep(DELAY);
            while let Some((lane, job)) = self.start_one(&due) {
                self.run(lane, job);
            }
        }
    }

    /// `due` has, for each lane, the number of the first job that may not start.
    fn start_one(&self, due: &[usize]) -> Option<(usize, Job)> {
        let mut state = self.lock();
        let is_due = |&lane: &usize| lane < due.len() && state.lanes[lane].started < due[lane];
        let choices: Vec<_> = state.ready_lanes().filter(is_due).collect();
        let lane = *choices.get(random::below(choices.len().max(1)))?;
        state.lanes[lane].started += 1;
        match state.lanes[lane].waiting.pop_front()? {
            job if state.is_failing && job.moves_bytes() => {
                Some((lane, Job::Copy(Box::new(|| Err(ECC_UNCORRECTABLE)))))
            }
            job => Some((lane, job)),
        }
    }

    fn run(&'static self, lane: usize, job: Job) {
        match job {
            Job::Copy(copy) => self.finish(lane, copy()),
            Job::Fill(fill) => {
                fill();
                self.finish(lane, Ok(()));
            }
            Job::HostFunction(function) => {
                thread::spawn(move || {
                    IS_WORKER.set(true);
                    function();
                    self.finish(lane, Ok(()));
                    self.runnable.notify_one();
                });
            }
        }
    }

    fn finish(&self, lane: usize, outcome: Result<(), Status>) {
        let lane = &mut self.lock().lanes[lane];
        if let Err(status) = outcome {
            lane.failures.push((lane.finished, status));
        }
        lane.finished += 1;
        self.finished.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn ready_lanes(&self) -> impl Iterator<Item = usize> {
        let may_start = |job: &Job| !(self.is_held && job.moves_bytes());
        (0..self.lanes.len()).filter(move |&index| {
            let lane = &self.lanes[index];
            lane.started == lane.finished && lane.waiting.front().is_some_and(may_start)
        })
    }
}

impl Default for State {
    fn default() -> Self {
        Self {
            lanes: vec![Lane::default()],
            is_held: false,
            is_failing: false,
        }
    }
}

impl Lane {
    fn pushed(&self) -> usize {
        self.started + self.waiting.len()
    }

    fn report(&mut self, jobs: &Range<usize>) -> Result<(), Status> {
        self.reported = self.reported.max(jobs.end);
        let failure = self.failures.iter().find(|(job, _)| jobs.contains(job));
        failure.map_or(Ok(()), |&(_, status)| Err(status))
    }
}

impl Job {
    fn moves_bytes(&self) -> bool {
        matches!(self, Self::Copy(_) | Self::Fill(_))
    }
}

/// Not part of CUDA: has a device keep its copies waiting, or fail them. Returns how many copies,
/// batches and launches are waiting.
#[unsafe(no_mangle)]
extern "C" fn standInControl(device: c_int, is_held: bool, is_failing: bool) -> usize {
    let queue = &device::under_test(device).queue;
    let mut state = queue.lock();
    (state.is_held, state.is_failing) = (is_held, is_failing);
    queue.runnable.notify_one();
    let is_counted = |job: &&Job| matches!(job, Job::Copy(_));
    let waiting = state.lanes.iter().flat_map(|lane| &lane.waiting);
    waiting.filter(is_counted).count()
}
