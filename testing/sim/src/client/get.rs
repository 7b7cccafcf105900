//! Runs the real get, and shows the oracle each value that it returns.

use std::time::Duration;

use store_client::simulation::{self as core, Action, Distance, ReadTarget};
use store_client::{Error, Source};
use store_protocol::{Id, Reply};

use super::{Cue, Progress, TIMEOUT, Task, check_error, engine_of};
use crate::engine::{Byte, Motion};
use crate::keys::{self, Key};
use crate::scenario::LONGEST_VALUE;
use crate::world::{Node, World};
use crate::{Checked, Safeguard, Seen};

pub(crate) struct Get {
    core: core::Get,
    buffers: Vec<Buffer>,
}

#[derive(Default)]
struct Buffer {
    key: Key,
    /// What it was last asked to take, and what it holds once that has landed.
    version: Id,
    bytes: Option<Vec<Byte>>,
    is_judged: bool,
}

impl Get {
    pub(crate) fn new(now: Duration, keys: impl IntoIterator<Item = Key>) -> Self {
        let buffer = |key| Buffer {
            key,
            ..Buffer::default()
        };
        let buffers: Vec<_> = keys.into_iter().map(buffer).collect();
        let keys = keys::pack(buffers.iter().map(|it| it.key));
        let targets = vec![Ok(ReadTarget::Whole(LONGEST_VALUE as usize)); buffers.len()];
        Self {
            core: core::Get::new(now, keys, targets, TIMEOUT),
            buffers,
        }
    }
}

impl World {
    pub(super) fn get(&mut self, task: &mut Task, get: &mut Get, cue: Cue) -> Checked<Progress> {
        match cue {
            Cue::Go => {}
            Cue::Reply(mut reply) => {
                if let Ok((Reply::Located(located), _)) = &mut reply
                    && !self.has(Safeguard::ReadersCheck)
                {
                    (located.sites.iter_mut()).for_each(|it| it.guard_micros = u64::MAX);
                }
                get.core.handle_reply(self.now, reply);
            }
            Cue::Ended(read, key) => {
                let result = self.engines.result_of(read);
                let bytes = &self.engines.transfers[read].bytes;
                get.buffers[key].bytes = result.is_ok().then(|| bytes.clone());
                self.coverage[Seen::ReadFailed] += u64::from(result.is_err());
                get.core.handle_transfer(self.now, key, result);
                self.judge(task, get, false)?;
            }
        }
        loop {
            match get.core.poll_action(self.now) {
                Action::Transfer => {
                    self.start_reads(task, get);
                    self.judge(task, get, true)?;
                }
                Action::Finish => return self.end_get(get),
                action => {
                    if self.act(task, action, get.core.sites()) {
                        return Ok(Progress::Busy);
                    }
                }
            }
        }
    }

    fn start_reads(&mut self, task: &mut Task, Get { core, buffers }: &mut Get) {
        let (sites, client) = (core.sites().to_vec(), &self.clients[task.client]);
        let distances = sites.iter().map(|site| {
            match (self.scenario).shares_host(Node::Client(task.client), engine_of(site)) {
                true => Distance::ThisHost,
                false => Distance::Elsewhere,
            }
        });
        let reads = core.poll_transfers(distances, &client.unhealthy, |key, object| {
            let cached = (client.hot_cache.as_ref()).and_then(|it| it.get(&object.version));
            cached
                .map(|it| buffers[key].bytes = Some(it.clone()))
                .is_some()
        });
        for read in reads {
            let buffer = &mut buffers[read.key];
            self.coverage[Seen::LateReadDiscarded] += u64::from(buffer.bytes.take().is_some());
            buffer.version = read.object.version;
            self.start_transfer(task, read, &sites, Motion::Read);
        }
    }

    /// Checks the values that have just become results, by a read's end or by a lookup.
    fn judge(&mut self, task: &Task, get: &mut Get, is_by_lookup: bool) -> Checked {
        let lookup = task.hold.expect("a value follows a lookup");
        let term = self.network.term_of(lookup.connection);
        for (at, buffer) in get.buffers.iter_mut().enumerate() {
            let Some(Ok(found)) = get.core.result(at).filter(|_| !buffer.is_judged) else {
                continue;
            };
            buffer.is_judged = true;
            let (key, bytes) = (
                buffer.key,
                buffer.bytes.as_ref().expect("a read has landed"),
            );
            let bytes = &bytes[..found.len];
            self.trace(format_args!("get {} of {key} returns {bytes:?}", task.id));
            let put_in = self.oracle.returned(key, bytes, task.id, term)?;
            self.coverage.count(Seen::Hit);
            self.coverage[Seen::HitFromEarlierMaster] += u64::from(put_in != term);
            if found.source == Source::HotCache {
                self.coverage.count(Seen::HotCacheHit);
                continue;
            }
            self.coverage[Seen::LateReadConfirmed] += u64::from(is_by_lookup);
            if let Some(cache) = &mut self.clients[task.client].hot_cache {
                cache.insert(buffer.version, bytes.to_vec());
            }
        }
        Ok(())
    }

    fn end_get(&self, get: &Get) -> Checked<Progress> {
        let mut progress = Progress::Succeeded;
        for (at, buffer) in get.buffers.iter().enumerate() {
            match get.core.result(at) {
                Some(Ok(_) | Err(Error::NotFound)) => continue,
                Some(Err(Error::NoSpace)) if self.lacks_memory_to_load(buffer.key) => continue,
                Some(Err(error)) => check_error(error)?,
                None => {}
            }
            progress = Progress::Failed;
        }
        Ok(progress)
    }
}
