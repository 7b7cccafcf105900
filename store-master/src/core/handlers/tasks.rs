//! Copying and moving an object to the segments that a client names.
//!
//! A task takes its targets one by one. Each step looks at where the copies are now, so it does not
//! matter what repairs, evictions and other tasks have done since the last.

use store_protocol::limits::MAX_REPLICAS;
use store_protocol::{Id, Reason, Refusal, Reply, StartTask, Status};

use crate::core::Core;
use crate::core::ids::{CallId, DonorId, Slot};
use crate::core::inflight::{Continuation, FetchOutcome, Purpose, TaskJob};
use crate::core::objects::{Phase, Replica};
use crate::core::space::{Extents, footprint};

/// The tasks that advance in one step of background work.
const STEP_TASKS: usize = 256;

const UNREADABLE: &str = "the target could not read the object";
const NOT_KEPT: &str = "the new copy did not last";

/// Why a step did not get a task any further.
enum Setback {
    /// It has to wait for others, up to its timeout.
    Busy,
    /// It may be tried again a few times.
    Failure(&'static str),
    Fatal(&'static str),
}

impl Core {
    pub(super) fn start_task(&mut self, call: CallId, start: StartTask) {
        let job = match self.plan(call, start) {
            Ok(job) => job,
            Err(refusal) => return self.reply(call, Reply::Refusal(refusal)),
        };
        let tenant = &self.catalog.tenants[self.tenant_of(call.session)];
        let id = self.catalog.ids.issue();
        self.tasks.insert(self.now, id, tenant.name.clone(), job);
        self.report_task(call, id);
    }

    pub(super) fn report_task(&mut self, call: CallId, id: Id) {
        let tenant = &self.catalog.tenants[self.tenant_of(call.session)];
        match self.tasks.report(id, &tenant.name) {
            Some(report) => self.reply(call, Reply::Task(report)),
            None => self.refuse(call, Reason::NoSuchTask, "the master knows no such task"),
        }
    }

    pub(super) fn may_run_tasks(&self) -> bool {
        self.tasks.has_next() && self.fetches.has_room()
    }

    pub(super) fn run_tasks(&mut self) {
        for _ in 0..STEP_TASKS {
            let next = self.fetches.has_room().then(|| self.tasks.next(self.now));
            let Some(task) = next.flatten() else {
                return;
            };
            match self.step(task) {
                Ok(()) => {}
                Err(Setback::Busy) => self.tasks.postpone(task),
                Err(Setback::Failure(why)) => self.tasks.retry(self.now, task, why),
                Err(Setback::Fatal(why)) => self.tasks.finish(self.now, task, Err(why)),
            }
        }
    }

    pub(super) fn task_after_fetch(&mut self, task: Id, target: DonorId, outcome: FetchOutcome) {
        match outcome {
            FetchOutcome::Kept => self.await_listing(task, target),
            FetchOutcome::Failed => (self.tasks).retry(self.now, task, UNREADABLE),
            FetchOutcome::Void => (self.tasks).retry(self.now, task, NOT_KEPT),
        }
    }

    /// Makes room in its tenant's quota for a task's next copy of the guarded object in `slot`.
    pub(super) fn fit_into_quota(&mut self, task: Id, slot: Slot) -> Result<(), Status> {
        let tenant = self.catalog.index.tenant_of(slot);
        let allowance = self.catalog.allowance_of(tenant);
        let Some(allowance) = allowance.filter(|_| self.adds_copy(task, slot)) else {
            return Ok(());
        };
        let object = &self.catalog.index[slot];
        let charge = object.charge() + object.len;
        let key = self.catalog.index.key_of(slot).bytes.to_vec();
        (self.catalog).make_room_in_quota(self.now, tenant.key(&key), charge, &allowance)?;
        Ok(())
    }

    /// Goes on once `target` has listed its copy, or is gone.
    pub(super) fn confirm_target(&mut self, task: Id, target: DonorId) {
        let has_copy = |&slot: &Slot| {
            self.catalog.donors[target].is_staying()
                && self.catalog.index[slot].is_in_memory_of(target)
        };
        let slot = self.object_of(task).filter(has_copy);
        let Some((slot, job)) = slot.zip(self.tasks.job_mut(task)) else {
            return self.tasks.retry(self.now, task, NOT_KEPT);
        };
        job.targets.pop();
        if !job.targets.is_empty() {
            return self.tasks.resume(task);
        }
        if let Some(source) = job.source.take() {
            let source = self.catalog.donors.of_segment(&source);
            self.drop_copies(slot, |it| it.donor != target && source.contains(&it.donor));
        }
        self.tasks.finish(self.now, task, Ok(()));
    }

    fn plan(&self, call: CallId, start: StartTask) -> Result<TaskJob, Refusal> {
        let (key, mut targets, source) = (start.key, start.targets, start.source);
        let catalog = &self.catalog;
        let invalid = |why| Refusal::new(Reason::InvalidSegment, why);
        let most = if source.is_some() { 1 } else { MAX_REPLICAS };
        if !(1..=most as usize).contains(&targets.len()) {
            return Err(invalid(format!("the task takes 1 to {most} targets")));
        }
        let key = catalog.index.hashed(self.tenant_of(call.session).key(&key));
        let slot = (catalog.find_visible(key))
            .map_err(|_| Refusal::new(Reason::NoSuchKey, "the key has no value"))?;
        let is_unknown = |it: &&String| catalog.donors.of_segment(it).is_empty();
        if let Some(unknown) = targets.iter().find(is_unknown) {
            return Err(invalid(format!("no segment is named {unknown:.100?}")));
        }
        if let Some(source) = &source {
            let holders = catalog.donors.of_segment(source);
            let receivers = catalog.donors.of_segment(&targets[0]);
            let is_held = |it: &Replica| holders.contains(&it.donor);
            if !catalog.index[slot].replicas.iter().any(is_held) {
                return Err(invalid("the source has no copy of the object".into()));
            } else if receivers.iter().any(|it| holders.contains(it)) {
                return Err(invalid("the source is the target".into()));
            }
        }
        if self.tasks.is_full() {
            let detail = "too many tasks are pending";
            return Err(Refusal::new(Reason::TooManyTasks, detail));
        }
        targets.reverse();
        Ok(TaskJob {
            slot,
            version: catalog.index[slot].version,
            targets,
            source,
            retries: 0,
        })
    }

    /// The object of a processing task, unless it has been removed or replaced.
    fn object_of(&self, task: Id) -> Option<Slot> {
        let (job, index) = (self.tasks.job(task)?, &self.catalog.index);
        let object = index.contains(job.slot).then(|| &index[job.slot])?;
        ((object.version, object.phase) == (job.version, Phase::Live)).then_some(job.slot)
    }

    /// A move adds no copy in memory only as long as its source has one to give up.
    fn adds_copy(&self, task: Id, slot: Slot) -> bool {
        let source = self.tasks.job(task).and_then(|it| it.source.as_ref());
        let mut donors = source
            .into_iter()
            .flat_map(|it| self.catalog.donors.of_segment(it));
        !donors.any(|it| self.catalog.index[slot].is_in_memory_of(it))
    }

    fn step(&mut self, task: Id) -> Result<(), Setback> {
        let (slot, job) = (self.object_of(task).zip(self.tasks.job(task))).ok_or(
            Setback::Fatal("the object was removed, replaced or evicted"),
        )?;
        let catalog = &self.catalog;
        let target = job.targets.last().expect("it would have ended");
        let mut donors = catalog.donors.of_segment(target);
        if donors.is_empty() {
            return Err(Setback::Fatal("the target has left the store"));
        }
        donors.retain(|it| catalog.donors[*it].takes_puts(self.now));
        let object = &catalog.index[slot];
        if let Some(&holder) = donors.iter().find(|&&it| object.is_in_memory_of(it)) {
            self.await_listing(task, holder);
            return Ok(());
        } else if object.memory_replicas().count() >= MAX_REPLICAS as usize
            && self.adds_copy(task, slot)
        {
            return Err(Setback::Fatal("the object has as many copies as it may"));
        } else if !catalog.is_in_memory(slot) {
            return Err(match self.start_load(slot) {
                Status::NoSpace => Setback::Failure("the object's donor has no room to load it"),
                _ => Setback::Busy,
            });
        }
        // Or each move of an object that is always being read would leave one more copy behind.
        donors.retain(|it| !catalog.is_still_read_on(slot, *it));
        let room = |id: &DonorId| {
            let donor = &catalog.donors[*id];
            let fits = catalog.prospect_bytes(donor) >= footprint(object.len);
            (fits, donor.space.free_bytes())
        };
        let receiver = donors.into_iter().max_by_key(room);
        let receiver = receiver.filter(|_| !self.fetches.is_under_way(slot));
        let receiver = receiver.ok_or(Setback::Busy)?;

        // Guarded first, lest it be evicted to make room for itself.
        self.catalog.guard(slot);
        let room = self.reserve_for_task(task, slot, receiver);
        let extents = room.map_err(|status| {
            self.catalog.unguard(slot);
            match status {
                Status::Again => Setback::Busy,
                Status::OverQuota => {
                    Setback::Failure("another copy does not fit the tenant's quota")
                }
                _ => Setback::Failure("the target has no room"),
            }
        })?;
        self.order_fetch(slot, receiver, extents, Purpose::Task(task));
        Ok(())
    }

    fn reserve_for_task(
        &mut self,
        task: Id,
        slot: Slot,
        donor: DonorId,
    ) -> Result<Extents, Status> {
        let catalog = &self.catalog;
        let bytes = footprint(catalog.index[slot].len);
        let needed = bytes + catalog.reserve_bytes(&catalog.donors[donor], bytes);
        if catalog.donors[donor].capacity() < needed {
            return Err(Status::NoSpace);
        }
        self.fit_into_quota(task, slot)?;
        let catalog = &mut self.catalog;
        catalog.move_kept(self.now, needed, |id, _| id == donor);
        // Nothing is evicted for a copy that would not fit even then.
        if catalog.obtainable_bytes(&catalog.donors[donor]) >= needed {
            catalog.reserve_on(self.now, donor, bytes)
        } else if catalog.prospect_bytes(&catalog.donors[donor]) >= needed {
            Err(Status::Again)
        } else {
            Err(Status::NoSpace)
        }
    }

    /// A copy counts, and a move's source may go, only once the next master would find it.
    fn await_listing(&mut self, task: Id, target: DonorId) {
        self.catalog.donors.stream(target).orders(0);
        self.after_orders([target], Continuation::Listed(task, target));
    }
}
