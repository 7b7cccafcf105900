//! Runs the real put.

use std::time::Duration;

use store_client::simulation::{self as core, Action, HoldTiming, Seal};
use store_client::transfer_engine::Protocol;
use store_client::{Error, PutOptions, Stored};
use store_protocol::{Call, Id, Reply};

use super::line::Ticket;
use super::{Cue, Progress, TIMEOUT, Task, check_error, engine_of};
use crate::engine::{Motion, SEALS_BASE};
use crate::keys::{self, Key};
use crate::oracle::WriteId;
use crate::world::{Node, World};
use crate::{Checked, Safeguard, Seen};

pub(crate) struct Put {
    /// Until it has finished.
    core: Option<core::Put>,
    replaces: bool,
    /// Those of its latest round.
    writes: Vec<WriteId>,
    sealing: Option<Box<Sealing>>,
}

/// A put that waits for its seals, and for the master to publish it.
struct Sealing {
    reservation: Option<Ticket>,
    reply: Option<Result<(Reply, HoldTiming), Error>>,
}

impl Put {
    /// A put of a value of some length under each key.
    pub(crate) fn new(
        now: Duration,
        values: &[(Key, u64)],
        options: PutOptions,
        replaces: bool,
    ) -> Self {
        let keys = keys::pack(values.iter().map(|it| it.0));
        let lens = values.iter().map(|it| Ok(it.1 as usize));
        let core = core::Put::new(now, keys, lens, &options.replace(replaces), TIMEOUT);
        Self {
            core: Some(core),
            replaces,
            writes: Vec::new(),
            sealing: None,
        }
    }
}

impl World {
    pub(super) fn put(&mut self, task: &mut Task, put: &mut Put, cue: Cue) -> Checked<Progress> {
        let mut core = put.core.take().expect("a job ends once");
        match cue {
            _ if put.sealing.is_some() => {
                if !self.go_on_sealing(task, put, &mut core, cue)? {
                    put.core = Some(core);
                    return Ok(Progress::Busy);
                }
            }
            Cue::Go => {}
            Cue::Reply(reply) => core.handle_reply(self.now, reply),
            Cue::Ended(write, key) => {
                let engine = self.engines.transfers[write].engine;
                let site = core.sites().iter().position(|it| engine_of(it) == engine);
                let site = site.expect("a write goes to a site") as u32;
                core.handle_transfer(self.now, key, site, self.engines.result_of(write));
            }
        }
        loop {
            match core.poll_action(self.now, || self.clients[task.client].unhealthy.clone()) {
                Action::Transfer => put.writes = self.start_writes(task, &mut core)?,
                Action::Finish => return self.end_put(core, put.replaces),
                action => {
                    if let Action::Call(Call::Publish(_)) = action {
                        self.start_sealing(task, put, &mut core);
                    }
                    if self.act(task, action, core.sites()) {
                        put.core = Some(core);
                        return Ok(Progress::Busy);
                    }
                }
            }
        }
    }

    fn start_writes(&mut self, task: &mut Task, core: &mut core::Put) -> Checked<Vec<WriteId>> {
        let (sites, mut writes) = (core.sites().to_vec(), Vec::new());
        for transfer in core.poll_transfers(&self.clients[task.client].unhealthy) {
            let write = self.oracle.write_of(transfer.object.version)?;
            let token = transfer.token.expect("a write has a token");
            self.start_transfer(task, transfer, &sites, Motion::Write { write, token });
            writes.push(write);
        }
        self.maybe_strike(task, core);
        Ok(writes)
    }

    fn start_sealing(&mut self, task: &mut Task, put: &mut Put, core: &mut core::Put) {
        for Seal { site, addr, token } in Vec::from_iter(core.seals()) {
            if !self.has(Safeguard::Seal) {
                core.handle_seal(Ok(Protocol::Tcp));
                continue;
            }
            let (owner, site) = (Node::Client(task.client), &core.sites()[site]);
            let places = vec![(addr - SEALS_BASE) as usize];
            let id = self.launch(owner, site, Id::default(), places, Motion::Seal { token });
            task.transfers.insert(id, 0);
        }
        put.sealing = Some(Box::new(Sealing {
            reservation: task.hold,
            reply: None,
        }));
        self.maybe_strike(task, core);
    }

    /// Says whether the put has been handed its reply.
    fn go_on_sealing(
        &mut self,
        task: &mut Task,
        put: &mut Put,
        core: &mut core::Put,
        cue: Cue,
    ) -> Checked<bool> {
        let sealing = put.sealing.as_mut().expect("it is sealing");
        match cue {
            Cue::Go => {}
            Cue::Reply(reply) => sealing.reply = Some(reply),
            Cue::Ended(seal, _) => core.handle_seal(self.engines.result_of(seal)),
        }
        let is_over = |reply: &mut Result<_, _>| reply.is_err() || task.transfers.is_empty();
        let Some(reply) = sealing.reply.take_if(is_over) else {
            return Ok(false);
        };
        task.transfers.clear();
        if reply.is_ok() && core.is_sealed() {
            self.coverage.count(Seen::PutSealed);
            (put.writes.iter()).try_for_each(|&it| self.oracle.sealed(it))?;
            self.end_sealed(sealing.reservation);
        } else {
            self.coverage[Seen::SealLost] += u64::from(reply.is_ok());
            self.release(sealing.reservation);
        }
        put.sealing = None;
        self.maybe_strike(task, core);
        core.handle_reply(self.now, reply);
        Ok(true)
    }

    fn maybe_strike(&mut self, task: &Task, core: &core::Put) {
        if let Some(site) = core.sites().first() {
            self.inject_fault_mid_put(task.client, engine_of(site));
        }
    }

    fn end_put(&mut self, core: core::Put, replaces: bool) -> Checked<Progress> {
        let mut progress = Progress::Succeeded;
        for result in core.into_results() {
            match result {
                Ok(Stored::Written { .. }) if replaces => self.coverage.count(Seen::Upsert),
                Ok(Stored::Written { .. }) => self.coverage.count(Seen::Put),
                Ok(Stored::Duplicate) => {}
                unstored => {
                    unstored.err().iter().try_for_each(check_error)?;
                    progress = Progress::Failed;
                }
            }
        }
        Ok(progress)
    }
}
