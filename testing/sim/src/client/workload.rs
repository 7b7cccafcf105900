//! The jobs that clients take on, and the short ones among them.

use store_client::{Pin, PutOptions};
use store_protocol::{Call, Exists, Remove, Reply, Sweep};

use super::{Cue, Get, Progress, Put, Task, check_error};
use crate::keys::{self, Key};
use crate::network::ConnectionId;
use crate::scenario::{LONGEST_VALUE, pick};
use crate::world::World;
use crate::{Checked, Seen, Violation};

pub(crate) enum Job {
    Get(Get),
    Put(Put),
    /// One call, which the oracle judges as the master answers it.
    Call(Call),
    Purge(Purge),
}

/// A `remove_all`, or a `remove_matching`.
#[derive(Default)]
pub(crate) struct Purge {
    matching: Option<Vec<Key>>,
    force: bool,
    next: Option<u32>,
    /// The connections that its answers came on.
    answered_on: Vec<ConnectionId>,
}

impl Purge {
    pub(crate) fn new(matching: Option<Vec<Key>>, force: bool) -> Self {
        Self {
            matching,
            force,
            next: Some(0),
            answered_on: Vec::new(),
        }
    }
}

impl World {
    pub(super) fn draw_job(&mut self) -> Job {
        let draw = |_| self.rng.char(keys::ALL);
        let mut chosen: Vec<_> = (0..3).map(draw).collect();
        chosen.truncate(self.rng.usize(1..=3));
        let (keys, force) = (keys::pack(chosen.iter().copied()), self.rng.u8(..3) > 0);
        match self.rng.u8(..100) {
            0..42 => Job::Get(Get::new(self.now, chosen)),
            42..86 => Job::Put(self.draw_put(chosen)),
            86..95 => Job::Call(Call::Remove(Remove { keys, force })),
            95..98 => Job::Call(Call::Exists(Exists { keys })),
            98 => Job::Purge(Purge::new(Some(chosen), force)),
            _ => Job::Purge(Purge::new(None, force)),
        }
    }

    fn draw_put(&mut self, keys: Vec<Key>) -> Put {
        let rng = &mut self.rng;
        let values: Vec<_> = (keys.iter())
            .map(|&key| (key, rng.u64(2..=LONGEST_VALUE)))
            .collect();
        let mut options = PutOptions::default().replicas(pick(rng, [1, 1, 2, 2, 3]));
        let is_plain = rng.bool();
        let replaces = !is_plain && rng.u8(..4) > 0;
        if !is_plain {
            if rng.u8(..3) > 0 {
                options = options.pin(pick(
                    rng,
                    [Pin::None, Pin::None, Pin::Soft(None), Pin::Hard],
                ));
            }
            if rng.u8(..4) == 0 {
                options = options.prefer([rng.u8(..4).to_string()]);
            }
            if rng.u8(..4) == 0 {
                options = options.groups(vec![[rng.u8(b'x'..=b'y')]; keys.len()]);
            }
        }
        Put::new(self.now, &values, options, replaces)
    }

    pub(super) fn advance_job(
        &mut self,
        task: &mut Task,
        job: &mut Job,
        cue: Cue,
    ) -> Checked<Progress> {
        match (job, cue) {
            (Job::Get(get), cue) => self.get(task, get, cue),
            (Job::Put(put), cue) => self.put(task, put, cue),
            (_, Cue::Reply(Err(error))) => check_error(&error).map(|()| Progress::Failed),
            (Job::Purge(purge), cue) => self.purge(task, purge, cue),
            (Job::Call(call), Cue::Go) => Ok(self.await_answer(task, call.clone())),
            (Job::Call(call), _) => {
                self.coverage[Seen::Remove] += u64::from(matches!(call, Call::Remove(_)));
                Ok(Progress::Succeeded)
            }
        }
    }

    fn await_answer(&mut self, task: &mut Task, call: Call) -> Progress {
        self.ask(task, call);
        Progress::Busy
    }

    fn purge(&mut self, task: &mut Task, purge: &mut Purge, cue: Cue) -> Checked<Progress> {
        let force = purge.force;
        if let Cue::Reply(Ok((reply, _))) = cue {
            purge.answered_on.extend(task.hold.map(|it| it.connection));
            match reply {
                Reply::Swept(swept) => {
                    purge.next = swept.next;
                    let mut listed = keys::unpack(&swept.keys);
                    listed.retain(|key| purge.matching.iter().flatten().any(|it| it == key));
                    if !listed.is_empty() {
                        let keys = keys::pack(listed);
                        return Ok(self.await_answer(task, Call::Remove(Remove { keys, force })));
                    }
                }
                Reply::Statuses(_) => {}
                reply => return Err(Violation::Protocol(format!("a sweep got {reply:?}"))),
            }
        }
        if let Some(from) = purge.next {
            let sweep = Sweep {
                from,
                remove: purge.matching.is_none(),
                force,
                prepares_removal: purge.matching.is_some(),
                pattern: purge
                    .matching
                    .as_deref()
                    .map(keys::pattern)
                    .unwrap_or_default(),
            };
            return Ok(self.await_answer(task, Call::Sweep(sweep)));
        }

        self.coverage.count(Seen::Sweep);
        purge.answered_on.dedup();
        if let [connection] = purge.answered_on[..]
            && force
        {
            let keys = purge.matching.take().unwrap_or(keys::ALL.collect());
            self.oracle
                .purged(&keys, task.id, self.network.term_of(connection));
        }
        Ok(Progress::Succeeded)
    }
}
