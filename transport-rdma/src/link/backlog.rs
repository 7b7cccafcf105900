//! The slices of a link that are on no NIC, and each rail's share of them.
//!
//! A rail is a local NIC. Rails come for work when they have room, so a slow one gets less and a
//! dead one none.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use transport_core::Error;

use crate::{
    RdmaConfig,
    plan::{Job, Slice, Work},
};

/// The most slices under one doorbell and one completion.
pub(crate) const CHAIN_SLICES: usize = 64;
/// A chain ends after this many bytes, so that completions keep coming on a slow path.
const CHAIN_BYTES: u64 = 256 << 10;
/// Spreading less than this over several rails costs more than it gains.
const LEAST_SHARE: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Backlog {
    queue: VecDeque<Work>,
    queued_bytes: u64,
    /// Writes that may still land through the connection named, until it is fenced.
    held: Vec<(u64, Work)>,
    /// By rail: its bytes in flight, if it has a live path.
    loads: Vec<Option<u64>>,
    /// One bit for each rail that was turned away and has not been called back.
    waiting: u64,
    progressed: Instant,
    slice_bytes: usize,
    window_bytes: u64,
}

impl Backlog {
    pub(crate) fn new(rails: usize, config: &RdmaConfig, now: Instant) -> Self {
        Self {
            queue: VecDeque::new(),
            queued_bytes: 0,
            held: Vec::new(),
            loads: vec![None; rails],
            waiting: 0,
            progressed: now,
            slice_bytes: config.slice_bytes,
            window_bytes: config.window_bytes as u64,
        }
    }

    pub(crate) fn push(&mut self, work: Work) {
        if !work.slices.is_empty() {
            self.queued_bytes += work.bytes();
            self.queue.push_back(work);
        }
    }

    /// Takes back work that a path did not finish. It has waited longest, so it goes first.
    pub(crate) fn put_back(&mut self, work: Work) {
        if !work.slices.is_empty() {
            self.queued_bytes += work.bytes();
            self.queue.push_front(work);
        }
    }

    pub(crate) fn hold(&mut self, connection: u64, writes: Work) {
        if !writes.slices.is_empty() {
            self.held.push((connection, writes));
        }
    }

    pub(crate) fn holds(&self, connection: u64) -> bool {
        self.held.iter().any(|(holder, _)| *holder == connection)
    }

    /// Sends the writes held for `connection` again if it was fenced, and else gives them up.
    pub(crate) fn settle(&mut self, connection: u64, fenced: Result<(), &Error>) {
        let held = self
            .held
            .extract_if(.., |(holder, _)| *holder == connection);
        for (_, writes) in held.collect::<Vec<_>>() {
            match fenced {
                Ok(()) => self.put_back(writes),
                Err(error) => writes.fail(&error.clone().with_unknown_outcome()),
            }
        }
    }

    /// Notes what a rail has in flight, and when it last saw bytes land.
    pub(crate) fn report(&mut self, rail: usize, load: Option<u64>, landed: Option<Instant>) {
        self.loads[rail] = load;
        self.progressed = self.progressed.max(landed.unwrap_or(self.progressed));
    }

    /// Cuts the next chain for `rail` into `chain`, if there is work and the rail has less than
    /// its share. Otherwise the rail is [`called`](Self::call_rails) when more work comes.
    pub(crate) fn take(&mut self, rail: usize, chain: &mut Vec<Slice>) -> Option<Arc<Job>> {
        while let Some(work) = self
            .queue
            .pop_front_if(|work| work.job.batch.is_cancelled())
        {
            self.queued_bytes -= work.bytes();
            work.fail(&Error::Cancelled);
        }
        let load = self.loads[rail]?;
        let room = self.share().saturating_sub(load).min(CHAIN_BYTES);
        let Some(work) = self.queue.front_mut().filter(|_| room > 0) else {
            self.waiting |= 1 << rail;
            return None;
        };

        chain.clear();
        let mut bytes = 0;
        while bytes < room
            && chain.len() < CHAIN_SLICES
            && let Some(rest) = work.slices.front_mut()
        {
            let slice = rest.split_to(self.slice_bytes);
            if rest.len == 0 {
                work.slices.pop_front();
            }
            bytes += slice.len as u64;
            chain.push(slice);
        }
        self.queued_bytes -= bytes;
        self.loads[rail] = Some(load + bytes);
        match work.slices.is_empty() {
            true => self.queue.pop_front().map(|work| work.job),
            false => Some(work.job.clone()),
        }
    }

    /// The rails to tell that there is work.
    pub(crate) fn call_rails(&mut self) -> impl Iterator<Item = usize> + use<> {
        let called = match self.queue.is_empty() {
            true => 0,
            false => mem::take(&mut self.waiting),
        };
        // Whoever hears first gets a small batch whole, so it must not always be the same rail.
        let rails = self.loads.len();
        let first = fastrand::usize(..rails);
        let order = (first..rails).chain(0..first);
        order.filter(move |rail| called & (1 << rail) != 0)
    }

    /// Fails the queued slices of `job` that `select` picks, as the peer would if it were sent them.
    pub(crate) fn refuse(&mut self, job: &Arc<Job>, select: impl Fn(&Slice) -> bool) {
        self.queue.retain_mut(|work| {
            if Arc::ptr_eq(&work.job, job) {
                for slice in work.split_off(&select).slices {
                    self.queued_bytes -= slice.len as u64;
                    job.batch.fail(slice.request, slice.out_of_range());
                }
            }
            !work.slices.is_empty()
        });
    }

    pub(crate) fn fail_queued(&mut self, error: &Error) {
        self.queue.drain(..).for_each(|work| work.fail(error));
        self.queued_bytes = 0;
    }

    pub(crate) fn fail_held(&mut self, error: &Error) {
        let error = error.clone().with_unknown_outcome();
        self.held.drain(..).for_each(|(_, work)| work.fail(&error));
    }

    /// Fails work that was cancelled, or has seen no progress on the link for `timeout`.
    pub(crate) fn expire(&mut self, peer: &str, timeout: Duration, now: Instant) {
        let verdict = |job: &Job| {
            if job.batch.is_cancelled() {
                return Some(Error::Cancelled);
            }
            let waited = now.duration_since(job.submitted.max(self.progressed));
            (waited >= timeout).then(|| Error::TimedOut {
                peer: peer.to_owned(),
                after: timeout,
            })
        };
        self.queue.retain(|work| {
            let error = verdict(&work.job).inspect(|error| {
                self.queued_bytes -= work.bytes();
                work.fail(error);
            });
            error.is_none()
        });
        self.held.retain(|(_, work)| {
            let error = verdict(&work.job).map(Error::with_unknown_outcome);
            error.inspect(|error| work.fail(error)).is_none()
        });
    }

    /// An even part of the link's unfinished bytes, within the window.
    fn share(&self) -> u64 {
        let live = self.loads.iter().flatten();
        let (rails, in_flight) = live.fold((0, 0), |(n, sum), load| (n + 1, sum + load));
        let even = (self.queued_bytes + in_flight).div_ceil(u64::max(rails, 1));
        even.max(LEAST_SHARE).min(self.window_bytes)
    }
}
