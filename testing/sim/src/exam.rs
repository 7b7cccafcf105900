//! Once the faults end, the store must work again and hold on to nothing.

use std::time::Duration;

use store_protocol::limits::TESTIMONY_LIFETIME;

use crate::client::{Get, Job, Purge, Put};
use crate::scenario::LONGEST_VALUE;
use crate::world::{Event, World, ms};
use crate::{Checked, Seen, Violation, keys};

const POLL: Duration = ms(250);

/// Longer than the last fault, the longest timeout and the longest pause in repairs together.
const TIMEOUT: Duration = ms(90_000);

const CHECKS: [Check; 8] = [
    Check::Settle,
    Check::RebuildReplicas,
    Check::ReadAll,
    Check::RemoveAll,
    Check::FreeAllSpace,
    Check::Put,
    Check::ReadAll,
    Check::End,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Check {
    Settle,
    RebuildReplicas,
    ReadAll,
    RemoveAll,
    FreeAllSpace,
    Put,
    End,
}

pub(crate) struct Exam {
    check: usize,
    deadline: Duration,
    has_asked: bool,
}

impl Exam {
    pub(crate) fn is_passed(&self) -> bool {
        CHECKS[self.check] == Check::End
    }
}

impl World {
    pub(crate) fn begin_exam(&mut self) {
        self.trace(format_args!("the faults end"));
        self.network.mend_all();
        self.exam = Some(Exam {
            check: 0,
            deadline: self.now + TIMEOUT,
            has_asked: false,
        });
        self.after(POLL, Event::Examine);
    }

    pub(crate) fn examine(&mut self) -> Checked {
        self.after(POLL, Event::Examine);
        let exam = self.exam.as_ref().expect("an exam");
        let (at, deadline) = (exam.check, exam.deadline);
        let Some(lack) = self.lack(CHECKS[at])? else {
            self.trace(format_args!("passed {:?}", CHECKS[at]));
            self.exam = Some(Exam {
                check: at + 1,
                deadline: self.now
                    + TIMEOUT
                    + self.time_to_miss_a_witness() * u32::from(CHECKS[at + 1] == Check::RemoveAll),
                has_asked: false,
            });
            return Ok(());
        };
        match self.now < deadline {
            true => Ok(()),
            false => Err(Violation::Stuck(format!("{:?}: {lack}", CHECKS[at]))),
        }
    }

    /// A donor that has left an engine which lives on cannot be found dead, so a master that did not
    /// see it leave must wait until it would have stopped testifying.
    fn time_to_miss_a_witness(&self) -> Duration {
        match self.coverage[Seen::DonorLeft] {
            0 => Duration::ZERO,
            _ => TESTIMONY_LIFETIME * 9 / 8,
        }
    }

    /// What keeps a check from being passed, if anything.
    fn lack(&mut self, check: Check) -> Checked<Option<String>> {
        let Some(core) = self.masters[self.registry.leader].core() else {
            return Ok(Some("no master leads".into()));
        };
        let found = keys::unpack(&core.list_of(&self.scenario.tenant, 0).keys);
        let (usage, donors) = (core.usage(), 0..self.donors.len());
        let job = match check {
            Check::Settle => {
                let mut nodes = self.nodes().into_iter();
                let now = self.now;
                let is_settled = usage.donors == self.donors.len() as u64
                    && self.clients.iter().all(|it| it.is_idle())
                    && !self.network.carries_a_put()
                    && !self.oracle.awaits_a_commit()
                    && nodes.all(|it| self.process(it).runs_at(now));
                if !is_settled {
                    return Ok(Some(format!("a job or a donor hangs, at {usage:?}")));
                }
                let copies = donors.flat_map(|at| self.listed_copies(at));
                self.oracle
                    .check_survivors(copies, |key| found.contains(&key))?;
                return Ok(None);
            }
            Check::RebuildReplicas => return Ok(self.missing_replica()),
            Check::FreeAllSpace => {
                let listed: usize = donors.map(|at| self.held_copies(at).count()).sum();
                let used_bytes = usage.used_bytes + usage.disk_used_bytes;
                let is_empty = (used_bytes, usage.objects, listed) == (0, 0, 0);
                return Ok((!is_empty).then(|| format!("{listed} copies listed, at {usage:?}")));
            }
            Check::ReadAll => Job::Get(Get::new(self.now, keys::ALL)),
            Check::RemoveAll => Job::Purge(Purge::new(None, true)),
            Check::Put => {
                let options = store_client::PutOptions::default().replicas(2);
                // A store that drops nothing keeps a reserve, which may leave room for only one.
                let values = 1 + usize::from(self.scenario.config.evict_from_memory);
                Job::Put(Put::new(
                    self.now,
                    &[('a', 4), ('b', 4)][..values],
                    options,
                    false,
                ))
            }
            Check::End => return Ok(None),
        };
        if self.clients[0].is_idle() {
            let exam = self.exam.as_mut().expect("an exam");
            if std::mem::replace(&mut exam.has_asked, true) && self.clients[0].succeeded {
                return Ok(None);
            }
            self.begin_job(0, job)?;
        }
        Ok(Some("the call does not succeed".into()))
    }

    /// A value that lacks a copy although a donor has room for one.
    fn missing_replica(&self) -> Option<String> {
        self.oracle
            .short_of_copies()
            .find_map(|(version, len, holders)| {
                let has_room = |&at: &usize| {
                    let keeps_reserve = !self.scenario.config.evict_from_memory
                        && self.scenario.disk_blocks[at] > 0;
                    let wanted = len
                        + if keeps_reserve {
                            LONGEST_VALUE as usize
                        } else {
                            0
                        };
                    !holders.contains(&self.donors[at].id)
                        && self.engines[at].free_bytes() >= wanted
                };
                let at = (0..self.donors.len()).find(has_room)?;
                Some(format!("{version:?} has no copy on Donor({at})"))
            })
    }
}
