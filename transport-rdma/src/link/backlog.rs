//! The slices of a link that are on no NIC, and each rail's share of them.
//!
//! A rail is a local NIC. Rails come for work when they have room, so a slow one gets less and a
//! dead one none. A rail gets only work that prefers it, or has no better path left.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use transport_core::Error;

use super::class::Class;
use crate::{
    RdmaConfig,
    nic_set::{Affinity, NicSet},
    plan::{CHAIN_SLICES, Job, Slice, Work},
};

/// A chain ends after this many bytes, so that completions keep coming on a slow path.
const CHAIN_BYTES: u64 = 256 << 10;
/// Spreading less than this over several rails costs more than it gains.
const LEAST_SHARE: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Backlog {
    /// At most one for each pair of a local and a remote memory location.
    classes: Vec<Class>,
    /// Dropping work may end its batch, which runs wakers and destructors. That is left to the
    /// caller, for when it holds no lock.
    finished: Vec<Work>,
    /// By rail: the remote NICs that it reaches, or is expected to.
    usable: Vec<NicSet>,
    /// Writes that may still land through the connection named, until it is fenced.
    unfenced: Vec<(u64, Work)>,
    /// By rail: its bytes in flight, if it has a live path.
    depths: Vec<Option<u64>>,
    /// The rails that were turned away and have not been called back.
    waiting: NicSet,
    progressed: Instant,
    slice_bytes: usize,
    window_bytes: u64,
}

impl Backlog {
    pub(crate) fn new(rails: usize, config: &RdmaConfig, now: Instant) -> Self {
        Self {
            classes: Vec::new(),
            finished: Vec::new(),
            usable: vec![NicSet::ALL; rails],
            unfenced: Vec::new(),
            depths: vec![None; rails],
            waiting: NicSet::default(),
            progressed: now,
            slice_bytes: config.slice_bytes,
            window_bytes: config.window_bytes as u64,
        }
    }

    pub(crate) fn push(&mut self, work: Work) {
        self.enqueue(work, VecDeque::push_back);
    }

    /// Takes back work that a path did not finish. It has waited longest, so it goes first.
    pub(crate) fn put_back(&mut self, work: Work) {
        self.enqueue(work, VecDeque::push_front);
    }

    pub(crate) fn await_fence(&mut self, connection: u64, writes: Work) {
        match writes.slices.is_empty() {
            true => self.finished.push(writes),
            false => self.unfenced.push((connection, writes)),
        }
    }

    pub(crate) fn take_finished(&mut self) -> Vec<Work> {
        mem::take(&mut self.finished)
    }

    /// Notes the remote NICs that each rail reaches.
    pub(crate) fn reroute(&mut self, usable: &[NicSet]) {
        if self.usable != usable {
            self.usable.copy_from_slice(usable);
            for class in &mut self.classes {
                class.reroute(usable);
            }
        }
    }

    /// Whether some work can take none of the paths that are `live`.
    pub(crate) fn is_stranded(&self, live: &[NicSet]) -> bool {
        (self.classes.iter()).any(|class| !class.queue.is_empty() && !class.has_path_in(live))
    }

    /// Each kind of work that there has been since the last call, with its most unfinished bytes.
    pub(crate) fn take_loads(&mut self) -> Vec<(Affinity, u64)> {
        let load =
            |class: &mut Class| (class.affinity, mem::take(&mut class.peak).max(class.bytes));
        let loads = self.classes.iter_mut().map(load);
        loads.filter(|&(_, bytes)| bytes > 0).collect()
    }

    pub(crate) fn awaits_fence(&self, connection: u64) -> bool {
        self.unfenced.iter().any(|(of, _)| *of == connection)
    }

    /// Sends the writes held for `connection` again if it was fenced, and else gives them up.
    pub(crate) fn settle(&mut self, connection: u64, fenced: Result<(), &Error>) {
        let settled = self.unfenced.extract_if(.., |(of, _)| *of == connection);
        for (_, writes) in settled.collect::<Vec<_>>() {
            match fenced {
                Ok(()) => self.put_back(writes),
                Err(error) => {
                    writes.fail(&error.clone().with_unknown_outcome());
                    self.finished.push(writes);
                }
            }
        }
    }

    /// Notes what a rail has in flight, and when it last saw bytes land.
    pub(crate) fn report(&mut self, rail: usize, depth: Option<u64>, landed: Option<Instant>) {
        self.depths[rail] = depth;
        self.progressed = self.progressed.max(landed.unwrap_or(self.progressed));
    }

    /// Cuts the next chain for `rail` into `chain`, if there is work for one of the remote NICs in
    /// `open` and the rail has less than its share. Returns the remote NICs that it may go to.
    /// Otherwise the rail is [`called`](Self::call_rails) when more work comes.
    pub(crate) fn take(
        &mut self,
        rail: usize,
        open: NicSet,
        chain: &mut Vec<Slice>,
    ) -> Option<(Arc<Job>, NicSet)> {
        for class in &mut self.classes {
            while let Some(work) = (class.queue).pop_front_if(|w| w.job.batch.is_cancelled()) {
                class.bytes -= work.bytes();
                work.fail(&Error::Cancelled);
                self.finished.push(work);
            }
        }
        let depth = self.depths[rail]?;
        let offers = self
            .classes
            .iter()
            .enumerate()
            .filter_map(|(index, class)| {
                let first = class
                    .queue
                    .front()
                    .filter(|_| class.remotes(rail).meets(open))?;
                let room = self.share(class).saturating_sub(depth).min(CHAIN_BYTES);
                (room > 0).then_some((first.job.submitted, index, room))
            });
        let Some((_, oldest, room)) = offers.min() else {
            self.waiting.set(rail, true);
            return None;
        };
        let class = &mut self.classes[oldest];
        let work = class.queue.front_mut()?;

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
        class.bytes -= bytes;
        self.depths[rail] = Some(depth + bytes);
        let job = match work.slices.is_empty() {
            true => class.queue.pop_front()?.job,
            false => work.job.clone(),
        };
        Some((job, class.remotes(rail)))
    }

    /// The rails to tell that there is work for them.
    pub(crate) fn call_rails(&mut self) -> impl Iterator<Item = usize> + use<> {
        let mut called = NicSet::default();
        for class in self.classes.iter().filter(|class| !class.queue.is_empty()) {
            for rail in 0..self.depths.len() {
                if self.waiting.contains(rail) && !class.remotes(rail).is_empty() {
                    self.waiting.set(rail, false);
                    called.set(rail, true);
                }
            }
        }
        // Whoever hears first gets a small batch whole, so it must not always be the same rail.
        let rails = self.depths.len();
        let first = fastrand::usize(..rails);
        let order = (first..rails).chain(0..first);
        order.filter(move |&rail| called.contains(rail))
    }

    /// Fails the queued slices of `job` that `select` picks, as the peer would if it were sent them.
    pub(crate) fn refuse(&mut self, job: &Arc<Job>, select: impl Fn(&Slice) -> bool) {
        for class in &mut self.classes {
            for work in class.queue.iter_mut().filter(|w| Arc::ptr_eq(&w.job, job)) {
                for slice in work.split_off(&select).slices {
                    class.bytes -= slice.len as u64;
                    job.batch.fail(slice.request, slice.out_of_range());
                }
            }
            // The caller holds the job, so this ends no batch.
            class.queue.retain(|work| !work.slices.is_empty());
        }
    }

    pub(crate) fn fail_queued(&mut self, error: &Error) {
        self.fail_queued_if(|_| Some(error.clone()));
    }

    pub(crate) fn fail_unfenced(&mut self, error: &Error) {
        self.fail_unfenced_if(|_| Some(error.clone()));
    }

    /// Fails work that was cancelled, or has seen no progress on the link for `timeout`.
    pub(crate) fn expire(&mut self, peer: &str, timeout: Duration, now: Instant) {
        let progressed = self.progressed;
        let error_of = |job: &Job| {
            if job.batch.is_cancelled() {
                return Some(Error::Cancelled);
            }
            let waited = now.duration_since(job.submitted.max(progressed));
            (waited >= timeout).then(|| Error::TimedOut {
                peer: peer.to_owned(),
                after: timeout,
            })
        };
        self.fail_queued_if(error_of);
        self.fail_unfenced_if(error_of);
    }

    fn fail_queued_if(&mut self, error_of: impl Fn(&Job) -> Option<Error>) {
        for class in &mut self.classes {
            for work in mem::take(&mut class.queue) {
                match error_of(&work.job) {
                    Some(error) => {
                        class.bytes -= work.bytes();
                        work.fail(&error);
                        self.finished.push(work);
                    }
                    None => class.queue.push_back(work),
                }
            }
        }
    }

    fn fail_unfenced_if(&mut self, error_of: impl Fn(&Job) -> Option<Error>) {
        let failed = self.unfenced.extract_if(.., |(_, work)| {
            let error = error_of(&work.job).map(Error::with_unknown_outcome);
            error.inspect(|error| work.fail(error)).is_some()
        });
        self.finished.extend(failed.map(|(_, work)| work));
    }

    fn enqueue(&mut self, work: Work, insert: fn(&mut VecDeque<Work>, Work)) {
        if work.slices.is_empty() {
            return self.finished.push(work);
        }
        let in_flight: u64 = self.depths.iter().flatten().sum();
        work.by_affinity(|affinity, work| {
            let classes = &mut self.classes;
            let known = classes.iter().position(|class| class.affinity == affinity);
            let index = known.unwrap_or_else(|| {
                classes.retain(|class| !class.queue.is_empty());
                classes.push(Class::new(affinity, &self.usable));
                classes.len() - 1
            });
            let class = &mut classes[index];
            class.bytes += work.bytes();
            class.peak = class.peak.max(class.bytes + in_flight);
            insert(&mut class.queue, work);
        });
    }

    /// An even part of what `class` has queued and its rails have in flight, within the window.
    fn share(&self, class: &Class) -> u64 {
        let serves = |&rail: &usize| class.remotes(rail).meets(self.usable[rail]);
        let live = (0..self.depths.len())
            .filter(serves)
            .filter_map(|rail| self.depths[rail]);
        let (rails, total) = live.fold((0, 0), |(n, sum), depth| (n + 1, sum + depth));
        let even = (class.bytes + total).div_ceil(u64::max(rails, 1));
        even.max(LEAST_SHARE).min(self.window_bytes)
    }
}
