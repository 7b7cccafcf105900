//! The tasks that a master knows, and whose turn it is.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use store_protocol::{Id, TaskReport, TaskState, Tenant, micros};

use crate::TaskLimits;
use crate::core::ids::Slot;

#[derive(Default)]
pub(crate) struct Tasks {
    limits: TaskLimits,
    /// The Unix time of the master's start.
    started_micros: u64,
    records: BTreeMap<Id, TaskRecord>,
    /// Ids order by age, so these are first come, first served.
    pending: BTreeMap<Id, TaskJob>,
    processing: BTreeMap<Id, TaskJob>,
    finished: VecDeque<Id>,
    /// The processing ones that can take a step, and those that try again at the next tick.
    ready: VecDeque<Id>,
    postponed: Vec<Id>,
}

struct TaskRecord {
    /// By name, since a tenant's id is reused once it has nothing in the store.
    tenant: Tenant,
    is_move: bool,
    state: TaskState,
    failure: &'static str,
    created_at: Duration,
    updated_at: Duration,
}

/// What an unfinished task has left to do. It holds nothing while it waits.
pub(crate) struct TaskJob {
    pub(crate) slot: Slot,
    /// Tells its object from a later one in that slot.
    pub(crate) version: Id,
    /// The next is the last.
    pub(crate) targets: Vec<String>,
    pub(crate) source: Option<String>,
    pub(crate) retries: u32,
}

impl Tasks {
    pub(crate) fn new(limits: TaskLimits, started_micros: u64) -> Self {
        Self {
            limits,
            started_micros,
            ..Self::default()
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.pending.len() >= self.limits.max_pending
    }

    pub(crate) fn insert(&mut self, now: Duration, id: Id, tenant: Tenant, job: TaskJob) {
        let record = TaskRecord {
            tenant,
            is_move: job.source.is_some(),
            state: TaskState::Pending,
            failure: "",
            created_at: now,
            updated_at: now,
        };
        self.records.insert(id, record);
        self.pending.insert(id, job);
    }

    pub(crate) fn report(&self, id: Id, tenant: &Tenant) -> Option<TaskReport> {
        let record = self.records.get(&id).filter(|it| it.tenant == *tenant)?;
        Some(TaskReport {
            id,
            is_move: record.is_move,
            state: record.state.into(),
            failure: record.failure.into(),
            created_micros: self.started_micros + micros(record.created_at),
            updated_micros: self.started_micros + micros(record.updated_at),
        })
    }

    pub(crate) fn has_next(&self) -> bool {
        !self.ready.is_empty()
            || !self.pending.is_empty() && self.processing.len() < self.limits.max_processing
    }

    /// The task to take a step. It gets another once it is resumed or postponed.
    pub(crate) fn next(&mut self, now: Duration) -> Option<Id> {
        if !self.has_next() || !self.ready.is_empty() {
            return self.ready.pop_front();
        }
        let (id, job) = self.pending.pop_first()?;
        self.processing.insert(id, job);
        self.enter(now, id, TaskState::Processing, "");
        Some(id)
    }

    /// `None` if the task has ended, as by its timeout.
    pub(crate) fn job(&self, id: Id) -> Option<&TaskJob> {
        self.processing.get(&id)
    }

    pub(crate) fn job_mut(&mut self, id: Id) -> Option<&mut TaskJob> {
        self.processing.get_mut(&id)
    }

    pub(crate) fn resume(&mut self, id: Id) {
        self.ready.push_back(id);
    }

    pub(crate) fn postpone(&mut self, id: Id) {
        self.postponed.push(id);
    }

    /// Postpones a task that has met with a `failure`, unless it has had all its retries.
    pub(crate) fn retry(&mut self, now: Duration, id: Id, failure: &'static str) {
        match self.processing.get_mut(&id) {
            Some(job) if job.retries < self.limits.max_retries => {
                job.retries += 1;
                self.postpone(id);
            }
            _ => self.finish(now, id, Err(failure)),
        }
    }

    pub(crate) fn finish(&mut self, now: Duration, id: Id, outcome: Result<(), &'static str>) {
        if self.processing.remove(&id).is_none() && self.pending.remove(&id).is_none() {
            return;
        }
        match outcome {
            Ok(()) => self.enter(now, id, TaskState::Succeeded, ""),
            Err(failure) => self.enter(now, id, TaskState::Failed, failure),
        }
        self.finished.push_back(id);
        if self.finished.len() > self.limits.max_finished
            && let Some(oldest) = self.finished.pop_front()
        {
            self.records.remove(&oldest);
        }
    }

    pub(crate) fn tick(&mut self, now: Duration) {
        let overdue = |jobs: &BTreeMap<Id, TaskJob>, timeout: Option<Duration>| {
            let is_overdue =
                |id: &Id| timeout.is_some_and(|it| now - self.records[id].updated_at > it);
            // Tasks begin in the order of their ids.
            Vec::from_iter(jobs.keys().copied().take_while(is_overdue))
        };
        let unbegun = overdue(&self.pending, self.limits.pending_timeout);
        for id in overdue(&self.processing, self.limits.processing_timeout) {
            self.finish(now, id, Err("it did not end in time"));
        }
        for id in unbegun {
            self.finish(now, id, Err("its turn did not come in time"));
        }
        self.ready.extend(self.postponed.drain(..));
    }

    fn enter(&mut self, now: Duration, id: Id, state: TaskState, failure: &'static str) {
        let record = self.records.get_mut(&id).expect("a job has a record");
        (record.state, record.failure, record.updated_at) = (state, failure, now);
    }
}
