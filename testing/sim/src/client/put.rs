//! Runs the real put.

use std::time::Duration;

use store_client::simulation::{self as core, Action};
use store_client::{PutOptions, Stored};

use super::{Cue, Progress, TIMEOUT, Task, check_error, engine_of};
use crate::engine::Motion;
use crate::keys::{self, Key};
use crate::world::World;
use crate::{Checked, Seen};

pub(crate) struct Put {
    /// Until it has finished.
    core: Option<core::Put>,
    replaces: bool,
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
        }
    }
}

impl World {
    pub(super) fn put(&mut self, task: &mut Task, put: &mut Put, cue: Cue) -> Checked<Progress> {
        let mut core = put.core.take().expect("a job ends once");
        match cue {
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
                Action::Transfer => self.start_writes(task, &mut core)?,
                Action::Finish => return self.end_put(core, put.replaces),
                action => {
                    if self.act(task, action, core.sites()) {
                        put.core = Some(core);
                        return Ok(Progress::Busy);
                    }
                }
            }
        }
    }

    fn start_writes(&mut self, task: &mut Task, core: &mut core::Put) -> Checked {
        let sites = core.sites().to_vec();
        for transfer in core.poll_transfers(&self.clients[task.client].unhealthy) {
            let write = self.oracle.write_of(transfer.object.version)?;
            let token = transfer.token.expect("a write has a token");
            self.start_transfer(task, transfer, &sites, Motion::Write { write, token });
        }
        Ok(())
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
