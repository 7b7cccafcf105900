//! A get: rounds of a lookup and reads, in which a late read waits to be confirmed.

use std::time::Duration;

use store_protocol::{Call, Id, Located, Lookup, Reply, Status};

use super::{Cue, Progress, TIMEOUT, Task, Ticket, misfit};
use crate::engine::{Motion, TransferId, places};
use crate::keys::{self, Key};
use crate::world::{Node, World, ms};
use crate::{Checked, Safeguard, Seen};

const DOUBT_PAUSE: Duration = ms(100);

pub(crate) struct Get {
    /// The keys that have no result yet.
    open: Vec<Entry>,
    /// Whether the last lookup found keys that are on their way from disk.
    awaits_disk: bool,
    has_failed: bool,
}

struct Entry {
    key: Key,
    /// Under way, or else ended after its guard did.
    read: Option<TransferId>,
    guarded_until: Duration,
    failed: Vec<Id>,
}

impl Get {
    pub(crate) fn new(keys: impl IntoIterator<Item = Key>) -> Self {
        let entry = |key| Entry {
            key,
            read: None,
            guarded_until: Duration::ZERO,
            failed: Vec::new(),
        };
        Self {
            open: keys.into_iter().map(entry).collect(),
            awaits_disk: false,
            has_failed: false,
        }
    }
}

impl World {
    pub(super) fn get(&mut self, task: &mut Task, get: &mut Get, cue: Cue) -> Checked<Progress> {
        let is_in_doubt = matches!(cue, Cue::Answer(..));
        match cue {
            Cue::Go | Cue::Lapsed => {}
            Cue::Answer(ticket, Reply::Located(it)) if it.objects.len() == get.open.len() => {
                self.hold(task, ticket);
                self.start_reads(task, get, ticket, &it)?;
            }
            Cue::Answer(_, reply) => return Err(misfit(&reply)),
            Cue::Ended(read) => self.end_read(task, get, read)?,
        }
        Ok(if !task.transfers.is_empty() {
            Progress::Busy
        } else if get.open.is_empty() && !get.has_failed {
            Progress::Succeeded
        } else if get.open.is_empty() || self.now > task.began_at + 2 * TIMEOUT {
            Progress::Failed
        } else if get.awaits_disk && get.open.iter().all(|it| it.read.is_none()) {
            // The loads may need the memory that the guard holds.
            self.release(task.hold.take());
            self.look_up(task, get)
        } else if is_in_doubt {
            self.pause(task, DOUBT_PAUSE)
        } else {
            self.look_up(task, get)
        })
    }

    fn look_up(&mut self, task: &mut Task, get: &Get) -> Progress {
        let keys = keys::pack(get.open.iter().map(|it| it.key));
        self.tally[Seen::LookupAwaited] += u64::from(get.awaits_disk);
        match get.awaits_disk {
            true => self.ask(task, Call::AwaitLookup(Lookup::of(keys))),
            false => self.ask(task, Call::Lookup(Lookup::of(keys))),
        }
    }

    fn start_reads(
        &mut self,
        task: &mut Task,
        get: &mut Get,
        lookup: Ticket,
        Located { objects, sites, .. }: &Located,
    ) -> Checked {
        get.awaits_disk = objects.iter().any(|it| it.status == Status::Loading);
        for (mut entry, object) in std::mem::take(&mut get.open).into_iter().zip(objects) {
            if let Some(read) = entry.read {
                let placement = self.engines.transfers[read].placement;
                match object.placements.iter().find(|it| it.id == placement) {
                    Some(it) if sites[it.site as usize].guard_micros > 0 => {
                        self.tally.count(Seen::LateReadConfirmed);
                        self.deliver(task, entry.key, read)?;
                        continue;
                    }
                    Some(_) => {
                        get.open.push(entry);
                        continue;
                    }
                    None => self.tally.count(Seen::LateReadDiscarded),
                }
            }
            if object.status == Status::Loading {
                entry.read = None;
                get.open.push(entry);
                continue;
            }
            let untried = object.placements.iter();
            let untried = untried.filter(|it| !entry.failed.contains(&it.id));
            let Some(placement) = self.rng.choice(untried.collect::<Vec<_>>()) else {
                get.has_failed |= match object.status {
                    Status::NotFound => false,
                    Status::NoSpace => !self.lacks_memory_to_load(entry.key),
                    _ => true,
                };
                continue;
            };
            let site = &sites[placement.site as usize];
            let guard = Duration::from_micros(site.guard_micros);
            entry.guarded_until = lookup.sent_at + guard - guard / 64;
            let (owner, places) = (
                Node::Client(task.client),
                places(&placement.extents, object.len),
            );
            entry.read = Some(self.launch(owner, site, placement.id, places, Motion::Read));
            task.transfers.extend(entry.read);
            get.open.push(entry);
        }
        Ok(())
    }

    fn end_read(&mut self, task: &Task, get: &mut Get, read: TransferId) -> Checked {
        let at = get.open.iter().position(|it| it.read == Some(read));
        let at = at.expect("every read has its key");
        let (entry, transfer) = (&mut get.open[at], &self.engines.transfers[read]);
        if !transfer.has_landed() {
            self.tally.count(Seen::ReadFailed);
            entry.failed.push(transfer.placement);
            entry.read = None;
        } else if self.now < entry.guarded_until || !self.has(Safeguard::ReadersCheck) {
            return self.deliver(task, get.open.remove(at).key, read);
        }
        Ok(())
    }

    /// Hands a read's bytes to the caller.
    fn deliver(&mut self, task: &Task, key: Key, read: TransferId) -> Checked {
        let lookup = task.hold.expect("a read follows a lookup");
        let term = self.network.term_of(lookup.connection);
        let transfer = &self.engines.transfers[read];
        self.trace(format_args!(
            "get {} of {key} returns {:?}",
            task.id, transfer.bytes
        ));
        let put_in = self.oracle.returned(key, &transfer.bytes, task.id, term)?;
        self.tally.count(Seen::Hit);
        self.tally[Seen::HitFromEarlierMaster] += u64::from(put_in != term);
        Ok(())
    }
}
