//! A put: rounds of reserve, write and commit.

use std::mem;
use std::time::Duration;

use store_protocol::{Call, Id, Located, PutEnd, PutStart, Reply, Status, Terms};

use super::{Cue, Progress, TIMEOUT, Task, misfit};
use crate::engine::{Motion, places};
use crate::keys::{self, Key};
use crate::world::{Node, World, ms};
use crate::{Checked, Seen, Violation};

const BACKOFF_STEP: Duration = ms(20);

#[derive(Default)]
pub(crate) struct Put {
    /// The keys that have no result yet, and the lengths of their values.
    open: Vec<(Key, u64)>,
    replicas: u32,
    terms: Option<Terms>,
    /// What the master said to each of them when this round started.
    granted: Vec<Status>,
    failed: Vec<Id>,
    avoid: Vec<u64>,
    rounds: u32,
    was_refused: bool,
}

impl Put {
    /// The groups of `terms`, if any, are one for all the keys.
    pub(crate) fn new(values: Vec<(Key, u64)>, replicas: u32, terms: Option<Terms>) -> Self {
        Self {
            open: values,
            replicas,
            terms,
            ..Self::default()
        }
    }

    fn start(&self) -> PutStart {
        let mut terms = self.terms.clone().map(Box::new);
        if let Some(groups) = terms.as_mut().and_then(|it| it.groups.as_mut()) {
            *groups = groups
                .iter()
                .flat_map(|id| vec![id; self.open.len()])
                .collect();
        }
        PutStart {
            keys: keys::pack(self.open.iter().map(|it| it.0)),
            lens: self.open.iter().map(|it| it.1).collect(),
            replicas: self.replicas,
            avoid: self.avoid.clone(),
            terms,
            may_decline: true,
        }
    }
}

impl World {
    pub(super) fn put(&mut self, task: &mut Task, put: &mut Put, cue: Cue) -> Checked<Progress> {
        let mut ended = Vec::new();
        match cue {
            Cue::Go => return Ok(self.ask(task, Call::PutStart(put.start()))),
            Cue::Answer(ticket, Reply::Located(it)) if it.objects.len() == put.open.len() => {
                put.granted = it.objects.iter().map(|object| object.status).collect();
                if put.granted.contains(&Status::Done) {
                    self.hold(task, ticket);
                    self.start_writes(task, &it)?;
                }
            }
            Cue::Ended(write) => {
                let write = &self.engines.transfers[write];
                if !write.has_landed() {
                    put.failed.push(write.placement);
                    put.avoid = vec![write.donor];
                }
            }
            Cue::Answer(_, Reply::Statuses(it)) if it.statuses.len() == put.open.len() => {
                ended = it.statuses;
            }
            Cue::Answer(_, reply) => return Err(misfit(&reply)),
            Cue::Lapsed => {}
        }
        if !task.transfers.is_empty() {
            return Ok(Progress::Busy);
        }
        let failed = mem::take(&mut put.failed);
        // A reservation lives and dies with its connection.
        if let Some(hold) = task.hold.take()
            && self.clients[task.client].connection == Some(hold.connection)
        {
            let end = PutEnd {
                put: hold.id,
                failed,
            };
            return Ok(self.ask(task, Call::PutEnd(end)));
        }
        Ok(self.end_round(task, put, &ended))
    }

    fn start_writes(&mut self, task: &mut Task, located: &Located) -> Checked {
        let untokened = || Violation::Protocol("a put was given no token".into());
        let token = located.token.ok_or_else(untokened)?;
        for object in &located.objects {
            for placement in &object.placements {
                let (owner, site) = (Node::Client(task.client), placement.site as usize);
                let write = self.oracle.write_of(object.version)?;
                let places = places(&placement.extents, object.len);
                let motion = Motion::Write { write, token };
                let id = self.launch(owner, &located.sites[site], placement.id, places, motion);
                task.transfers.push(id);
            }
        }
        Ok(())
    }

    fn end_round(&mut self, task: &Task, put: &mut Put, ended: &[i32]) -> Progress {
        let replaces = put.terms.as_ref().is_some_and(|it| it.replace);
        let granted = mem::take(&mut put.granted);
        for (nth, &status) in granted.iter().enumerate().rev() {
            match status {
                Status::Done if ended.get(nth) == Some(&Status::Done.into()) => {
                    let seen = if replaces { Seen::Upsert } else { Seen::Put };
                    self.tally.count(seen);
                }
                Status::Done | Status::Again => continue,
                Status::Exists => {}
                _ => put.was_refused = true,
            }
            put.open.remove(nth);
        }
        put.rounds += 1;
        if put.open.is_empty() && !put.was_refused {
            Progress::Succeeded
        } else if put.open.is_empty() || self.now > task.began_at + TIMEOUT {
            Progress::Failed
        } else {
            self.pause(task, BACKOFF_STEP * (put.rounds - 1))
        }
    }
}
